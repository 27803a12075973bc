"""Sends the outbox by C-STORE. An object is deleted only after the destination has confirmed that it is stored."""

import logging
import sqlite3

import pydicom
import pynetdicom
from pynetdicom import status

from keras_nodules.pacs.association import TIMEOUT_S, PeerError, open_association
from keras_nodules.pacs.outbox import Outbox
from keras_nodules.pacs.settings import Peer, Settings

MAX_ERROR_RESPONSES = 10
_BATCH_SIZE = 32
_KINDS_BY_MODALITY = {"SR": "sr", "SEG": "seg", "DOC": "pdf"}  # Key images have any other modality.
_OUT_OF_RESOURCES = range(0xA700, 0xA800)

_log = logging.getLogger(__name__)


class _RejectionError(PeerError):
    """The destination will not store this object unless it is reconfigured."""


def send_due_objects(outbox: Outbox, destination: Peer, settings: Settings) -> bool:
    """Sends a batch of objects on one association.

    A kill between the response and its record sends the same object again, which a PACS recognizes by its UID.

    Args:
        outbox: The objects.
        destination: The storage SCP.
        settings: The calling AE title, and the kinds of objects to send. Objects of other kinds are deleted.

    Returns:
        Whether any object was due.
    """
    rows, batch = outbox.list_due(_BATCH_SIZE), []
    for row in rows:
        path = outbox.get_path(row["number"])
        dataset = pydicom.dcmread(path, stop_before_pixels=True) if path.exists() else None
        if dataset and _KINDS_BY_MODALITY.get(dataset.Modality, "images") in settings.send_objects:
            batch.append((row, dataset))
        else:
            outbox.delete_object(row["number"])
    if not batch:
        return bool(rows)
    failures: list[tuple[sqlite3.Row, PeerError]] = []
    try:
        sop_classes = {dataset.SOPClassUID for _, dataset in batch}
        with open_association(destination, settings.ae_title, sop_classes) as association:
            for row, dataset in batch:
                try:
                    _store_object(association, outbox, row, dataset)
                except PeerError as error:
                    failures.append((row, error))
    except PeerError as error:
        failures = [(row, error) for row, _ in batch]
    for row, failure in failures:
        outbox.record_failure(row["number"], str(failure), is_rejected=isinstance(failure, _RejectionError))
    for cause in {str(failure) for row, failure in failures if str(failure) != row["problem"]}:
        _log.warning("a result was not stored by %s: %s", destination, cause)
    return True


def _store_object(
    association: pynetdicom.Association, outbox: Outbox, row: sqlite3.Row, dataset: pydicom.Dataset
) -> None:
    if dataset.SOPClassUID in {context.abstract_syntax for context in association.rejected_contexts}:
        raise _RejectionError(f"it does not accept {dataset.SOPClassUID.name}; enable that, or set --send_objects")
    if not outbox.start_transfer(row["number"]):
        return
    try:
        code = association.send_c_store(outbox.get_path(row["number"])).get("Status")
    except RuntimeError:  # The association was aborted.
        code = None
    if code is None:
        raise PeerError(f"no C-STORE response within {TIMEOUT_S} s")
    if status.code_to_category(code) not in ("Success", "Warning"):
        is_permanent = code not in _OUT_OF_RESOURCES and row["tries"] + 1 >= MAX_ERROR_RESPONSES
        message = f"it responds to {dataset.SOPClassUID.name} with status {code:#06x}"
        raise _RejectionError(message) if is_permanent else PeerError(message)
    outbox.delete_object(row["number"])
    _log.info("sent %s %s", dataset.SOPClassUID.name, dataset.SOPInstanceUID)
