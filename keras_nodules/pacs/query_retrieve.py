"""Retrieves a patient's prior chest CT from the archive, by C-FIND and C-MOVE in the Study Root model.

A row of `retrievals` is a received study that needs a prior or, with `is_prior`, a study that the service requested.
"""

import logging
import re
import sqlite3
import time
from collections.abc import Iterator

import pydicom
import pynetdicom
from pynetdicom import status

from keras_nodules import ct
from keras_nodules.cohort import ScanLoader
from keras_nodules.errors import InputError
from keras_nodules.pacs.association import TIMEOUT_S, PeerError, open_association
from keras_nodules.pacs.inbox import get_study_key
from keras_nodules.pacs.log_messages import format_error
from keras_nodules.pacs.queue import IS_PENDING
from keras_nodules.pacs.settings import Peer
from keras_nodules.store import Store

MAX_PRIOR_STUDIES = 3
MAX_RETRY_DELAY_S = 3600
_MOVE_TIMEOUT_S = 600
_FIND_MODEL, _MOVE_MODEL = "1.2.840.10008.5.1.4.1.2.2.1", "1.2.840.10008.5.1.4.1.2.2.2"
_CHEST_PATTERN = re.compile(r"chest|th?ora[xck]|lung|pulm|body|\b(cap|tap)\b", re.IGNORECASE)
_OTHER_REGION_PATTERN = re.compile(
    r"head|brain|skull|sinus|neck|spine|abd|pelvi|liver|kidney|extrem|shoulder|knee|\bhip\b|ankle|foot|wrist",
    re.IGNORECASE,
)

_log = logging.getLogger(__name__)


def is_retrieved_prior(store: Store, study_key: str) -> bool:
    """Returns whether the service requested the study `study_key` as a prior."""
    return bool(store.query("SELECT 1 FROM retrievals WHERE study = ? AND is_prior", study_key))


def schedule_retrieval(store: Store, study_key: str, scan_id: str) -> None:
    """Requests a prior for the study `study_key` of `scan_id`, unless that was done before or it is a retrieved one."""
    store.execute("INSERT OR IGNORE INTO retrievals (study, scan_id) VALUES (?, ?)", study_key, scan_id)


def get_retrieval_problem(store: Store) -> str:
    """Returns why an outstanding retrieval last failed, or ""."""
    return store.query("SELECT max(problem) FROM retrievals WHERE NOT is_done")[0][0] or ""


def may_show_chest(*descriptions: str) -> bool:
    """Returns False if `descriptions` name another body region and not the chest. Unknown words do not exclude."""
    text = " ".join(descriptions)
    return bool(_CHEST_PATTERN.search(text) or not _OTHER_REGION_PATTERN.search(text))


class PriorRetriever:
    """Retrieves earlier studies, latest first, until one shows both lungs in full.

    Args:
        store: The results database.
        archive: The query/retrieve SCP.
        ae_title: The calling AE title, and the destination of C-MOVE.
    """

    def __init__(self, store: Store, archive: Peer, ae_title: str) -> None:
        self._store, self._archive, self._ae_title = store, archive, ae_title

    def retrieve_next(self) -> bool:
        """Advances one due retrieval by at most one prior study, and returns whether any was due."""
        rows = self._store.query(
            f"""SELECT * FROM retrievals WHERE NOT is_done AND NOT is_prior AND due <= ?
            AND NOT EXISTS (SELECT 1 FROM series WHERE series.study = awaited_study AND {IS_PENDING})
            ORDER BY due LIMIT 1""",
            time.time(),
        )
        for row in rows:
            try:
                awaited_study = self._retrieve_prior(row["scan_id"])
            except Exception as error:  # One study's invalid header or response must not block the other studies.
                self._record_failure(row, str(error) if isinstance(error, PeerError) else format_error(error))
            else:
                update = "UPDATE retrievals SET is_done = ?, awaited_study = ?, problem = '' WHERE study = ?"
                self._store.execute(update, not awaited_study, awaited_study, row["study"])
        return bool(rows)

    def _retrieve_prior(self, scan_id: str) -> str | None:
        """Returns the key of the prior study whose results decide the next step, or None if there is no next step."""
        try:
            source = ScanLoader(self._store).get_source(scan_id)
        except InputError:  # Without its files, it cannot be compared.
            return None
        with open_association(self._archive, self._ae_title, [_FIND_MODEL, _MOVE_MODEL]) as association:
            if association.rejected_contexts:
                raise PeerError("it does not accept C-FIND and C-MOVE in the Study Root model")
            candidates = _iter_prior_studies(association, source)
            for _, (study_uid, series_uids) in zip(range(MAX_PRIOR_STUDIES), candidates, strict=False):
                prior_key = get_study_key(source.identifiers.patient_id, study_uid)
                if self._store.query(f"SELECT 1 FROM series WHERE study = ? AND {IS_PENDING}", prior_key):
                    return prior_key
                if self._has_complete_scan(series_uids):
                    return None
                if not self._is_received(prior_key):
                    self._move_study(association, prior_key, study_uid, series_uids)
                    return prior_key
        return None

    def _has_complete_scan(self, series_uids: list[str]) -> bool:
        query = "SELECT metadata ->> 'inbox_path' FROM scans WHERE id = ? AND status = 'ok'"
        paths = [path for series_uid in series_uids for (path,) in self._store.query(query, series_uid)]
        return any(not path or (self._store.directory / path).exists() for path in paths)

    def _is_received(self, study_key: str) -> bool:
        """A study whose C-MOVE was interrupted is not received, even if some of its files are."""
        rows = self._store.query("SELECT is_done FROM retrievals WHERE study = ? AND is_prior", study_key)
        return (
            rows[0]["is_done"] if rows else bool(self._store.query("SELECT 1 FROM series WHERE study = ?", study_key))
        )

    def _move_study(
        self, association: pynetdicom.Association, study_key: str, study_uid: str, series_uids: list[str]
    ) -> None:
        self._store.execute("INSERT OR IGNORE INTO retrievals (study, is_prior) VALUES (?, true)", study_key)
        association.dimse_timeout = association.network_timeout = _MOVE_TIMEOUT_S
        for series_uid in series_uids:
            identifier = _build_identifier("SERIES", StudyInstanceUID=study_uid, SeriesInstanceUID=series_uid)
            *_, (response, _) = association.send_c_move(identifier, self._ae_title, _MOVE_MODEL)
            _require_success(response, f"C-MOVE to {self._ae_title}")
        self._store.execute("UPDATE retrievals SET is_done = true WHERE study = ?", study_key)
        _log.info("retrieved %d series of a prior study from %s", len(series_uids), self._archive)

    def _record_failure(self, row: sqlite3.Row, cause: str) -> None:
        if cause != row["problem"]:
            _log.warning("a prior was not retrieved from %s: %s", self._archive, cause)
        due = time.time() + min(2 ** min(row["attempt_count"], 30), MAX_RETRY_DELAY_S)
        update = "UPDATE retrievals SET attempt_count = attempt_count + 1, due = ?, problem = ? WHERE study = ?"
        self._store.execute(update, due, cause, row["study"])


def _iter_prior_studies(association: pynetdicom.Association, source: ct.Source) -> Iterator[tuple[str, list[str]]]:
    """Yields the UID and the CT series of each earlier study of the patient that may show the chest, latest first."""
    patient_id, study_date = source.identifiers.patient_id, source.identifiers.study_date
    if not patient_id or not study_date or re.search(r"[*?\\]", patient_id):  # Wildcards would match other patients.
        return
    date, birth_date = f"{study_date:%Y%m%d}", str(source.read_dicom_header().get("PatientBirthDate") or "")
    keys = dict.fromkeys(["PatientBirthDate", "StudyTime", "StudyInstanceUID", "StudyDescription"], "")
    keys |= {} if patient_id.isascii() else {"SpecificCharacterSet": "ISO_IR 192"}
    studies = _find_matches(association, "STUDY", PatientID=patient_id, StudyDate=f"-{date}", **keys)
    for study in sorted(studies, key=lambda match: (match["StudyDate"], match["StudyTime"]), reverse=True):
        is_same_patient = study["PatientID"] == patient_id and study["PatientBirthDate"] in (birth_date, "")
        if not is_same_patient or not "" < study["StudyDate"] < date:
            continue
        keys = dict.fromkeys(["SeriesInstanceUID", "SeriesDescription", "BodyPartExamined"], "")
        matches = _find_matches(
            association, "SERIES", StudyInstanceUID=study["StudyInstanceUID"], Modality="CT", **keys
        )
        if series_uids := [
            series["SeriesInstanceUID"]
            for series in matches
            if may_show_chest(study["StudyDescription"], series["SeriesDescription"], series["BodyPartExamined"])
        ]:
            yield study["StudyInstanceUID"], series_uids


def _find_matches(association: pynetdicom.Association, level: str, **keys: str) -> list[dict[str, str]]:
    *matches, (response, _) = association.send_c_find(_build_identifier(level, **keys), _FIND_MODEL)
    _require_success(response, "C-FIND")
    return [{keyword: str(match.get(keyword) or "").strip() for keyword in keys} for _, match in matches if match]


def _build_identifier(level: str, **keys: str) -> pydicom.Dataset:
    identifier = pydicom.Dataset()
    identifier.update({"QueryRetrieveLevel": level, **keys})  # type: ignore[dict-item]
    return identifier


def _require_success(response: pydicom.Dataset, request_name: str) -> None:
    if (code := response.get("Status")) is None:
        raise PeerError(
            f"no response to {request_name}; the timeout is {TIMEOUT_S} s, and {_MOVE_TIMEOUT_S} s for C-MOVE"
        )
    if status.code_to_category(code) != "Success":
        raise PeerError(f"it responds to {request_name} with status {code:#06x}")
