"""The service's DICOM networking and queue: receive, query and retrieve, send. Only a child process loads models."""

from keras_nodules.pacs.inbox import MAX_UPLOAD_BYTES, MAX_UPLOAD_FILES, Receipt
from keras_nodules.pacs.outbox import OutboxStatus
from keras_nodules.pacs.queue import QueueEntry
from keras_nodules.pacs.service import Service
from keras_nodules.pacs.settings import AE_TITLE, OBJECT_KINDS, Peer, Sender, Settings

__all__ = [
    "AE_TITLE",
    "MAX_UPLOAD_BYTES",
    "MAX_UPLOAD_FILES",
    "OBJECT_KINDS",
    "OutboxStatus",
    "Peer",
    "QueueEntry",
    "Receipt",
    "Sender",
    "Service",
    "Settings",
]
