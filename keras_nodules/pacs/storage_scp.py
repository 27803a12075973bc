"""The DICOM server: C-STORE and C-ECHO."""

import collections
import contextlib
import logging
import socket
import socketserver
import tempfile
import threading
import time
from collections.abc import Sequence
from typing import Any, cast

import pydicom
import pynetdicom
from pydicom import uid
from pynetdicom import _config, evt, pdu_primitives, service_class, sop_class, transport

from keras_nodules.ct.source import InvalidImageError
from keras_nodules.pacs import inbox
from keras_nodules.pacs.settings import Sender, Settings

MAX_ASSOCIATIONS = 10
NETWORK_TIMEOUT_S = 60
# The syntaxes that `ct.read` decodes, in order of preference: a sender may propose a lossy one first.
TRANSFER_SYNTAXES = [
    *(uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian, uid.DeflatedExplicitVRLittleEndian),
    *(uid.ExplicitVRBigEndian, uid.RLELossless, uid.JPEGLosslessSV1, uid.JPEGLossless, uid.JPEGLSLossless),
    *(uid.JPEG2000Lossless, uid.JPEGLSNearLossless, uid.JPEG2000, uid.JPEGExtended12Bit, uid.JPEGBaseline8Bit),
]
_SUCCESS, _OUT_OF_RESOURCES, _CANNOT_UNDERSTAND = 0x0000, 0xA700, 0xC000
_UNKNOWN_CALLING_TITLE = (1, 1, 3)  # The result, source and reason of an A-ASSOCIATE-RJ.
_ASSOCIATE_REQUEST_TYPE = b"\x01"
_VERIFICATION_SOP_CLASS = "1.2.840.10008.1.1"

_log = logging.getLogger(__name__)


class _Server(transport.ThreadedAssociationServer):
    daemon_threads = True
    senders: Sequence[Sender] = ()

    def verify_request(self, request: Any, client_address: Any) -> bool:
        """Rejects an unauthorized address before any of its data is parsed."""
        if self.senders and not any(sender.contains_address(client_address[0]) for sender in self.senders):
            _log.warning("rejected a DICOM connection from %s, which is not in --senders", client_address[0])
            return False
        request.settimeout(NETWORK_TIMEOUT_S)  # pynetdicom has no timeout for a peer that stalls within a PDU.
        request.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return True

    def finish_request(self, request: Any, client_address: Any) -> None:
        """Closes a connection that is not DICOM. pynetdicom would count a health check as an open association."""
        with contextlib.suppress(OSError):
            if request.recv(1, socket.MSG_PEEK) == _ASSOCIATE_REQUEST_TYPE:
                super().finish_request(request, client_address)
                return
        request.close()


class StorageScp:
    """Listens on background threads. It changes pynetdicom's settings and the temporary directory of its process.

    Args:
        target: Stores the received objects.
        settings: The address, AE title and allowed senders.

    Attributes:
        port: The port that it is bound to.
    """

    def __init__(self, target: inbox.Inbox, settings: Settings) -> None:
        self._inbox, self._senders = target, settings.senders
        self._byte_counts: collections.Counter[pynetdicom.Association] = collections.Counter()
        self._transfer_directory = target.scratch_directory / "transfers"
        self._transfer_directory.mkdir(exist_ok=True)
        # Objects are streamed to disk, so memory does not grow with their size.
        _config.STORE_RECV_CHUNKED_DATASET, tempfile.tempdir = True, str(self._transfer_directory)
        _config.LOG_HANDLER_LEVEL = "none"
        entity = pynetdicom.AE(settings.ae_title)
        entity.add_supported_context(_VERIFICATION_SOP_CLASS)
        entity.require_called_aet, entity.maximum_associations = True, MAX_ASSOCIATIONS
        entity.maximum_pdu_size, entity.network_timeout = 2**17, NETWORK_TIMEOUT_S
        handlers: list = [
            (evt.EVT_REQUESTED, self._handle_request),
            (evt.EVT_SOP_COMMON, _assign_storage_service),
            (evt.EVT_REJECTED, _log_rejection),
            (evt.EVT_DATA_RECV, self._limit_transfer),
            (evt.EVT_C_STORE, self._handle_store),
            (evt.EVT_CONN_CLOSE, lambda event: self._byte_counts.pop(event.assoc, None)),
        ]
        address = settings.host, settings.port
        self._server = cast(_Server, entity.make_server(address, evt_handlers=handlers, server_class=_Server))
        self._server.senders, self.port = settings.senders, self._server.server_address[1]
        threading.Thread(target=self._server.serve_forever, daemon=True).start()

    def close(self) -> None:
        """Stops listening."""
        socketserver.TCPServer.shutdown(self._server)  # pynetdicom's override is for the servers that it has started.
        self._server.server_close()

    def remove_stale_transfers(self) -> None:
        """Deletes the files of aborted transfers, which pynetdicom never does."""
        for path in self._transfer_directory.iterdir():
            with contextlib.suppress(FileNotFoundError):
                if time.time() - path.stat().st_mtime > 10 * NETWORK_TIMEOUT_S:
                    path.unlink()

    def _handle_request(self, event: evt.Event) -> None:
        peer: Any = event.assoc.requestor
        titles = {sender.title for sender in self._senders if sender.contains_address(peer.address)}
        if titles and not titles & {None, peer.primitive.calling_ae_title}:
            _log.warning("rejected a DICOM connection from %s, whose AE title is not in --senders", peer.address)
            event.assoc.acse.send_reject(*_UNKNOWN_CALLING_TITLE)
            event.assoc.kill()
            return
        event.assoc.acceptor.supported_contexts = [
            pynetdicom.build_context(class_uid, list(TRANSFER_SYNTAXES))
            for class_uid in [_VERIFICATION_SOP_CLASS, *_list_storage_classes(event)]
        ]

    def _limit_transfer(self, event: evt.Event) -> None:
        self._byte_counts[event.assoc] += len(event.data)
        if self._byte_counts[event.assoc] > inbox.MAX_FILE_BYTES:
            _log.warning("aborted a transfer past the limit of %g GiB", inbox.MAX_FILE_BYTES / 2**30)
            del self._byte_counts[event.assoc]
            event.assoc.abort()

    def _handle_store(self, event: evt.Event) -> int | pydicom.Dataset:
        del self._byte_counts[event.assoc]
        try:
            with event.dataset_path.open("rb") as stream:
                self._inbox.add_dicom(inbox.iter_chunks(stream))
        except InvalidImageError as error:
            return _reject_object(_CANNOT_UNDERSTAND, str(error))
        except OSError as error:
            return _reject_object(_OUT_OF_RESOURCES, str(error.strerror))
        return _SUCCESS


def _list_storage_classes(event: evt.Event) -> set[uid.UID]:
    """Includes private and unknown SOP classes, since a PACS abandons a study if one of its objects is rejected."""
    services = service_class.StorageServiceClass, service_class.ServiceClass
    class_uids = {context.abstract_syntax for context in event.assoc.requestor.requested_contexts}
    return {
        class_uid for class_uid in class_uids if class_uid and sop_class.uid_to_service_class(class_uid) in services
    }


def _assign_storage_service(event: evt.Event) -> dict[uid.UID, pdu_primitives.SOPClassCommonExtendedNegotiation]:
    """Routes the C-STORE requests of classes that pynetdicom does not know to its storage service."""
    items = {
        class_uid: pdu_primitives.SOPClassCommonExtendedNegotiation() for class_uid in _list_storage_classes(event)
    }
    for class_uid, item in items.items():
        item.sop_class_uid, item.service_class_uid = class_uid, service_class.StorageServiceClass.uid
    return items


def _log_rejection(event: evt.Event) -> None:
    peer, response = event.assoc.requestor, event.assoc.acceptor.primitive
    _log.warning("rejected a DICOM connection from %s: %s", peer.address, getattr(response, "reason_str", ""))


def _reject_object(status: int, cause: str) -> pydicom.Dataset:
    _log.warning("rejected a DICOM object: %s", cause)
    response = pydicom.Dataset()
    response.Status, response.ErrorComment = status, cause[:64]
    return response
