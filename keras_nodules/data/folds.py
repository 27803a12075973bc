"""Assigns each scan to a subset."""

import hashlib
from collections.abc import Mapping, Sequence

from keras_nodules.data.tfrecord import Shard
from keras_nodules.tables.scan_inputs import ScanInput

FOLD_COUNT = 10


def get_patient_id(scan: ScanInput) -> str:
    """Returns the patient id of `scan`. Its series is the default, so that a series' parts and crops share a fold."""
    return scan.patient or scan.source_seriesuid or scan.series_uid or scan.id


def assign_subsets(scans: Sequence[ScanInput], existing_shards: Mapping[str, Shard], seed: int) -> dict[str, int]:
    """Assigns each scan the first of: its own subset, its shard's, that of its patient's other scans, a seeded fold.

    Args:
        scans: The scans to assign.
        existing_shards: The shards of the output directory, by scan id.
        seed: The seed of `compute_fold`.

    Returns:
        The subsets by scan id.
    """
    fixed_subsets = {scan.id: existing_shards[scan.id].subset for scan in scans if scan.id in existing_shards}
    fixed_subsets |= {scan.id: scan.subset for scan in scans if scan.subset is not None}
    patient_subsets = {shard.patient: shard.subset for shard in existing_shards.values()}
    patient_subsets |= {get_patient_id(scan): fixed_subsets[scan.id] for scan in scans if scan.id in fixed_subsets}
    return {
        scan_id: fixed_subsets.get(scan_id, patient_subsets.get(patient_id, compute_fold(patient_id, seed)))
        for scan_id, patient_id in ((scan.id, get_patient_id(scan)) for scan in scans)
    }


def compute_fold(patient_id: str, seed: int) -> int:
    """Returns a fold from a hash of `seed` and `patient_id`, so it is independent of other patients and their order."""
    digest = hashlib.sha256(f"{seed} {patient_id}".encode(errors="replace")).digest()
    return int.from_bytes(digest) % FOLD_COUNT
