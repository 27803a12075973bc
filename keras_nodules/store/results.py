"""Stores scans, results, comparisons and readings. Each write updates what depends on it in the same transaction."""

import dataclasses
import json
import logging
import math
import time
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

from keras_nodules import storage
from keras_nodules.assessment import Priority, Reading
from keras_nodules.cad import Changes, Findings
from keras_nodules.store import readings, serialization, worklist
from keras_nodules.store.database import Database
from keras_nodules.store.records import Outcome, ScanMetadata, ScanRecord, get_scan_key

_ROLES = ("detector", "reducer", "malignancy", "meter")
# A series is complete if it shows this much of the largest lung volume and height in its study.
_MIN_VOLUME_FRACTION, _HEIGHT_TOLERANCE_MM = 0.9, 10
# The scans `other` of the patient of `scan`. Between two scans that manifests list, the manifests override the headers.
_SAME_PATIENT = """
    scans AS scan JOIN scans AS other ON other.manifest_patient = scan.manifest_patient OR (
        other.header_patient = scan.header_patient AND (scan.manifest_patient ISNULL OR other.manifest_patient ISNULL)
    )
"""

_log = logging.getLogger(__name__)


def get_settings(findings: Findings) -> dict[str, Any]:
    """Returns the models, threshold and guideline of `findings`, formatted for settings-mismatch errors."""
    models = {role: f"{model['name']} ({model['sha256'][:12]})" for role, model in findings.models.items()}
    settings = {"threshold": float(findings.threshold), "guideline": findings.guideline}
    return dict.fromkeys(_ROLES, "none") | models | settings


def select_primary(records: list[ScanRecord]) -> ScanRecord:
    """Returns the thinnest complete axial series among `records`, which have results, whatever their order."""
    min_volume_ml = _MIN_VOLUME_FRACTION * max(record.metadata.lung_volume_ml for record in records)
    min_height_mm = max(record.metadata.lung_height_mm for record in records) - _HEIGHT_TOLERANCE_MM

    def get_sort_key(record: ScanRecord) -> tuple:
        metadata = record.metadata
        is_complete = metadata.lung_volume_ml >= min_volume_ml and metadata.lung_height_mm >= min_height_mm
        slice_mm, slice_count = round(metadata.slice_mm or math.inf, 2), metadata.slice_count or 0
        return not is_complete, not metadata.is_axial, slice_mm, record.status != "ok", -slice_count, record.id

    return min(records, key=get_sort_key)


class Store(Database):
    """The results of one directory. `open_store` creates or migrates the database, and returns this.

    Example:
        >>> store = open_store("results")
        >>> for summary in store.list_worklist(limit=10):
        ...     print(summary.id, summary.priority.value, store.get_scan(summary.id).conclusion.next_step)
    """

    def get_scan(self, scan_id: str) -> ScanRecord | None:
        """Returns the record of `scan_id`, or None if it is not listed."""
        return self.find_scan(get_scan_key(scan_id))

    def require_scan(self, scan_id: str) -> ScanRecord:
        """Returns the record of `scan_id`, and raises `KeyError` if it is not listed."""
        if (record := self.get_scan(scan_id)) is None:
            raise KeyError(scan_id)
        return record

    def find_scan(self, key: str) -> ScanRecord | None:
        """Returns the record whose `key` this is, or None."""
        with self.transaction(read_only=True) as connection:
            row = connection.execute(
                """SELECT scans.*, settings, findings, changes FROM scans
                LEFT JOIN results ON results.scan_id = id LEFT JOIN comparisons ON comparisons.scan_id = id
                WHERE key = ?""",
                [key],
            ).fetchone()
            if row is None:
                return None
            scan_readings = tuple(self.list_readings(row["id"]))
        fields = {name: row[name] for name in ("id", "status", "reason", "follow_up_problem")}
        fields |= {name: row[name] for name in ("exported_hash", "export_problem")}
        fields |= {name: bool(row[name]) for name in ("is_primary", "follow_up_due")}
        fields |= {name: json.loads(row[name] or "{}") for name in ("identifiers", "settings")}
        if row["findings"]:
            fields["findings"] = serialization.from_dict(json.loads(row["findings"]))
        if row["changes"]:
            fields["comparison"] = serialization.deserialize_changes(json.loads(row["changes"]), fields["findings"])
        return ScanRecord(**fields, metadata=ScanMetadata(**json.loads(row["metadata"])), readings=scan_readings)

    def iter_scans(
        self, id_query: str = "SELECT id FROM scans ORDER BY position", *parameters: object
    ) -> Iterator[ScanRecord]:
        """Yields the records whose ids `id_query` selects. By default, all of them in the order of the tables."""
        return filter(None, (self.get_scan(row[0]) for row in self.query(id_query, *parameters)))

    def list_study(self, scan_id: str) -> list[ScanRecord]:
        """Returns the series with results in the study of `scan_id`."""
        query = "SELECT id FROM scans WHERE study = (SELECT study FROM scans WHERE id = ?) ORDER BY position"
        return list(self.iter_scans(query, scan_id))

    def list_patient(self, scan_id: str) -> list[ScanRecord]:
        """Returns the scans with results of the patient of `scan_id`, oldest first."""
        query = f"SELECT other.id FROM {_SAME_PATIENT} WHERE scan.id = ? ORDER BY other.date, other.id"
        return list(self.iter_scans(query, scan_id))

    def list_earlier_scans(self, scan_id: str) -> list[tuple[str, str]]:
        """Returns the id and status of the patient's primary series from before the date of `scan_id`, latest first."""
        query = f"""SELECT other.id, other.status FROM {_SAME_PATIENT}
            WHERE scan.id = ? AND other.date < scan.date AND other.is_primary
            ORDER BY other.date DESC, other.status != 'ok', other.id"""
        return [(other_id, status) for other_id, status in self.query(query, scan_id)]

    def list_dependents(self, scan_id: str) -> list[str]:
        """Returns the ids of the scans that were compared with `scan_id` as their prior."""
        return [row["scan_id"] for row in self.query("SELECT scan_id FROM comparisons WHERE prior_id = ?", scan_id)]

    def list_worklist(self, *, limit: int = 100, **options: Any) -> list[worklist.ScanSummary]:
        """Returns one page of the worklist. The arguments are those of `worklist.iter_summaries`."""
        return list(worklist.iter_summaries(self, limit=limit, **options))

    def count_priorities(self, **filters: Any) -> dict[Priority, int]:
        """Returns the number of unfinished scans by priority, with the `filters` of `worklist.iter_summaries`."""
        return worklist.count_priorities(self, **filters)

    def list_readings(self, scan_id: str) -> list[Reading]:
        """Returns each reader's latest reading of `scan_id`."""
        return readings.list_readings(self, scan_id)

    def get_cache(self, scan_id: str) -> dict[str, Any]:
        """Returns the `cache` that was saved with the result of `scan_id`, or an empty one."""
        rows = self.query("SELECT cache FROM results WHERE scan_id = ?", scan_id)
        return json.loads(rows[0]["cache"]) if rows else {}

    def get_images(self, scan_id: str, kind: str) -> Any:
        """Returns the images of the page of this `kind`, `scan` or `comparison`, or None if there are none."""
        rows = self.query("SELECT content FROM images WHERE scan_id = ? AND kind = ?", scan_id, kind)
        return json.loads(zlib.decompress(rows[0]["content"])) if rows else None

    def save_images(self, scan_id: str, kind: str, images: Any) -> None:
        """Replaces the `images`, in JSON types, of the page of this `kind`. None deletes them."""
        if images is None:
            self.execute("DELETE FROM images WHERE scan_id = ? AND kind = ?", scan_id, kind)
        else:
            content = zlib.compress(serialization.dump_json(images).encode(), level=1)
            self.execute("REPLACE INTO images VALUES (?, ?, ?)", scan_id, kind, content)

    def save_status(
        self, scan_id: str, status: str, reason: str = "", identifiers: Mapping[str, str] | None = None
    ) -> None:
        """Lists an input that has no result. A scan that has one is left unchanged.

        Args:
            scan_id: The input's id.
            status: `failed`, `skipped` or `not run`.
            reason: The cause, without any file name.
            identifiers: The patient and study identifiers by column name.
        """
        outcome = Outcome(scan_id, status, reason, identifiers=identifiers or {})
        with self.transaction():
            previous = self.get_scan(scan_id)
            if not previous or (previous.findings is None and previous.outcome != outcome):
                self._save_outcome(outcome)
                self.refresh_scan(scan_id)

    def save_result(
        self,
        findings: Findings,
        *,
        identifiers: Mapping[str, str] | None = None,
        metadata: ScanMetadata | None = None,
        images: Any = None,
        settings: Mapping[str, Any] | None = None,
        cache: Mapping[str, Any] | None = None,
    ) -> None:
        """Adds or replaces a scan's result. Its comparisons are kept unless the findings' geometry has changed.

        Args:
            findings: The result of inference.
            identifiers: The patient and study identifiers by column name.
            metadata: The patient, study and geometry. By default, the stored ones.
            images: The images of the scan's page, in JSON types.
            settings: The options that `findings` does not record.
            cache: Any JSON values that a later run can reuse.
        """
        scan_id = findings.scan_id
        geometry = [(item.position_mm, item.probability, item.kind, vars(item.to_nodule())) for item in findings]
        geometry_hash = storage.hash_text(serialization.dump_json([findings.review, geometry]))
        with self.transaction():
            if self.query("SELECT 1 FROM results WHERE scan_id = ? AND geometry_hash != ?", scan_id, geometry_hash):
                self._delete_comparisons(scan_id)
            self._save_outcome(Outcome.from_findings(findings, identifiers))
            self.execute(
                "REPLACE INTO results VALUES (?, ?, ?, ?, ?, ?)",
                *(scan_id, time.time_ns(), geometry_hash),
                serialization.dump_json(get_settings(findings) | dict(settings or {})),
                *map(serialization.dump_json, [serialization.to_dict(findings), cache or {}]),
            )
            self.save_images(scan_id, "scan", images)
            self.save_metadata(scan_id, metadata)

    def save_identifiers(self, scan_id: str, identifiers: Mapping[str, str]) -> None:
        """Replaces the patient and study identifiers of `scan_id`."""
        query = "UPDATE scans SET identifiers = ?1 WHERE id = ?2 AND identifiers != ?1 RETURNING id"
        with self.transaction():
            if self.execute(query, json.dumps(dict(identifiers)), scan_id):
                self.refresh_scan(scan_id)

    def save_metadata(self, scan_id: str, metadata: ScanMetadata | None) -> None:
        """Updates the patient, study and geometry of a scan with a result, and its study's primary series.

        Args:
            scan_id: The scan's id.
            metadata: The new values, or None to keep the stored ones. A manifest's patient and date are kept if it
                has none, so that processing the same files without the manifest loses no comparison.
        """
        with self.transaction():
            [row] = self.query("SELECT metadata, study FROM scans WHERE id = ?", scan_id)
            previous = ScanMetadata(**json.loads(row["metadata"]))
            metadata = metadata or previous
            if previous.header_patient not in (None, metadata.header_patient):
                _log.warning("scan %s has another patient than before, and is compared again", get_scan_key(scan_id))
                self.execute("DELETE FROM pinned_priors WHERE ? IN (scan_id, prior_id)", scan_id)
                self._delete_comparisons(scan_id)
            else:
                metadata = dataclasses.replace(
                    metadata,
                    manifest_patient=metadata.manifest_patient or previous.manifest_patient,
                    manifest_date=metadata.manifest_date or previous.manifest_date,
                )
            if previous.slice_count not in (None, metadata.slice_count):
                readings.reopen_readings(self, scan_id)
            self._mark_follow_up_due(scan_id)  # For the scans of its previous patient and date.
            study = metadata.study or get_scan_key(scan_id)
            self.execute("UPDATE scans SET metadata = ?, study = ? WHERE id = ?", metadata.to_json(), study, scan_id)
            for changed_study in {row["study"], study}:
                self._update_primary(changed_study)
            self._mark_follow_up_due(scan_id)
            self.refresh_scan(scan_id)

    def delete_scan(self, scan_id: str) -> None:
        """Removes `scan_id` with its result and comparisons. Its readings and exported files are kept."""
        with self.transaction():
            self._mark_follow_up_due(scan_id)
            self._delete_comparisons(scan_id)
            for row in self.execute("DELETE FROM scans WHERE id = ? RETURNING study", scan_id):
                self._update_primary(row["study"])
                self.set_property("revision", self.revision + 1)

    def get_pinned_prior(self, scan_id: str) -> tuple[str, float] | None:
        """Returns the id of the prior that is pinned for `scan_id` and the days since it, or None."""
        rows = self.query("SELECT prior_id, days FROM pinned_priors WHERE scan_id = ?", scan_id)
        return (rows[0]["prior_id"], rows[0]["days"]) if rows else None

    def pin_prior(self, scan_id: str, prior: tuple[str, float] | None) -> None:
        """Overrides prior selection for one scan.

        Args:
            scan_id: The current scan.
            prior: The id of its prior and the days since it, or None to select the prior by patient and date.
        """
        with self.transaction():
            if self.get_pinned_prior(scan_id) == prior:
                return
            self.execute("DELETE FROM pinned_priors WHERE scan_id = ?", scan_id)
            if prior:
                for ancestor_id in self.list_ancestors(prior[0]):  # The opposite order would close a cycle.
                    self.execute("DELETE FROM pinned_priors WHERE scan_id = ? AND prior_id = ?", ancestor_id, scan_id)
                self.execute("INSERT INTO pinned_priors VALUES (?, ?, ?)", scan_id, *prior)
            self._update_primary(self.query("SELECT study FROM scans WHERE id = ?", scan_id)[0]["study"])
            self._mark_follow_up_due(scan_id)
            for due_id in [scan_id, *self.list_dependents(scan_id)]:
                self.execute("UPDATE scans SET follow_up_due = true WHERE id = ?", due_id)

    def list_ancestors(self, scan_id: str) -> list[str]:
        """Returns `scan_id`, its pinned or else compared prior, that scan's prior, and so on."""
        query = """WITH RECURSIVE ancestors (id) AS (VALUES (?) UNION SELECT coalesce(
                (SELECT prior_id FROM pinned_priors WHERE scan_id = id),
                (SELECT prior_id FROM comparisons WHERE scan_id = id)
            ) FROM ancestors) SELECT id FROM ancestors WHERE id NOTNULL"""
        return [row["id"] for row in self.query(query, scan_id)]

    def save_comparison(self, scan_id: str, changes: Changes | None, images: Any = None, selection: str = "") -> None:
        """Replaces a scan's comparison. If it differs, the comparisons that continue its history become stale.

        Args:
            scan_id: The current scan.
            changes: Its comparison with its prior, or None to delete the stored one.
            images: The images of the comparison's page, in JSON types.
            selection: A hash of the candidate priors from which the prior was selected.
        """
        content = changes and serialization.dump_json(serialization.serialize_changes(changes))
        with self.transaction():
            rows = self.execute("DELETE FROM comparisons WHERE scan_id = ? RETURNING changes", scan_id)
            if changes:
                values = scan_id, changes.prior_id, selection, content
                self.execute("INSERT INTO comparisons VALUES (?, ?, ?, false, ?)", *values)
            self.save_images(scan_id, "comparison", images)
            if content != (rows[0]["changes"] if rows else None):
                query = "UPDATE comparisons SET is_stale = true WHERE prior_id = ? RETURNING scan_id"
                for row in self.execute(query, scan_id):
                    self.execute("UPDATE scans SET follow_up_due = true WHERE id = ?", row["scan_id"])
                self.refresh_scan(scan_id)

    def finish_follow_up(self, scan_id: str, problem: str = "") -> None:
        """Marks the follow-up of `scan_id` as done, or as failed because of `problem`."""
        with self.transaction():
            self.execute("UPDATE scans SET follow_up_due = false WHERE id = ?", scan_id)
            query = "UPDATE scans SET follow_up_problem = ?1 WHERE id = ?2 AND follow_up_problem != ?1 RETURNING id"
            if self.execute(query, problem, scan_id):
                self.refresh_scan(scan_id)

    def get_next_follow_up(self) -> ScanRecord | None:
        """Returns the earliest scan whose follow-up is due, or None."""
        return next(self.iter_scans("SELECT id FROM scans WHERE follow_up_due ORDER BY date, position LIMIT 1"), None)

    def save_reading(self, reading: Reading) -> Reading:
        """Commits a new revision of a reading. The call is idempotent.

        Args:
            reading: The reading, with the `revision` on which it is based.

        Returns:
            The stored reading, with its `revision` and `saved`.

        Raises:
            RevisionConflictError: `reading.revision` is not the reader's latest revision for the scan.
        """
        with self.transaction():
            stored_reading = readings.append_reading(self, reading)
            self.refresh_scan(reading.scan_id)
        return stored_reading

    def refresh_scan(self, scan_id: str) -> None:
        """Derives the conclusion of `scan_id` again, and updates its caches."""
        with self.transaction():
            self.set_property("revision", revision := self.revision + 1)
            if record := self.get_scan(scan_id):
                query = "UPDATE scans SET content_hash = ?, revision = ? WHERE id = ?"
                self.execute(query, record.content_hash, revision, scan_id)
                worklist.update_summary(self, record)

    def _save_outcome(self, outcome: Outcome) -> None:
        self.execute(
            """INSERT INTO scans (id, key, status, reason, identifiers, metadata) VALUES (?1, ?2, ?3, ?4, ?5, ?6)
            ON CONFLICT (id) DO UPDATE SET status = ?3, reason = ?4, identifiers = ?5, exported_hash = ''""",
            *(outcome.id, get_scan_key(outcome.id), outcome.status, outcome.reason.encode(errors="replace").decode()),
            *(json.dumps(dict(outcome.identifiers)), ScanMetadata().to_json()),
        )

    def _delete_comparisons(self, scan_id: str) -> None:
        """Deletes the comparisons in which the scan takes part, and schedules their replacement."""
        query = "SELECT scan_id FROM comparisons WHERE scan_id = ?1 OR prior_id = ?1"
        for row in self.query(query, scan_id):
            self.save_comparison(row["scan_id"], None)
            self.execute("UPDATE scans SET follow_up_due = true WHERE id = ?", row["scan_id"])

    def _mark_follow_up_due(self, scan_id: str) -> None:
        """Marks the scans that may have this one as their prior, and the scan itself if it has or may have one."""
        self.execute(
            f"""UPDATE scans SET follow_up_due = true WHERE id IN (
                SELECT iif(other.date > scan.date, other.id, scan.id) FROM {_SAME_PATIENT}
                WHERE scan.id = ?1 AND other.date != scan.date
                UNION SELECT scan_id FROM pinned_priors WHERE scan_id = ?1 OR prior_id = ?1
                UNION SELECT scan_id FROM comparisons WHERE scan_id = ?1 OR prior_id = ?1
            )""",
            scan_id,
        )

    def _update_primary(self, study: str | None) -> None:
        records = list(self.iter_scans("SELECT id FROM scans WHERE study = ?", study))
        series_ids = {record.id for record in records}
        # A series that is pinned to a prior in its own study is a separate timepoint.
        primary_ids = {name for name in series_ids if (pin := self.get_pinned_prior(name)) and pin[0] in series_ids}
        if candidates := [record for record in records if record.id not in primary_ids]:
            primary_ids.add(select_primary(candidates).id)
        for record in records:
            if record.is_primary != (record.id in primary_ids):
                self.execute("UPDATE scans SET is_primary = NOT is_primary WHERE id = ?", record.id)
                self._mark_follow_up_due(record.id)
                self.refresh_scan(record.id)
