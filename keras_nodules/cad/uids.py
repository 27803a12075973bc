"""Deterministic DICOM UIDs: the same content gets the same UID whenever it is written."""

import json
import uuid

from keras_nodules.cad.findings import Finding


def derive_uid(*content: object) -> str:
    """Derives a UID from content.

    Args:
        *content: JSON-serializable values.

    Returns:
        A UID under the root 2.25, which DICOM reserves for UUIDs.
    """
    return f"2.25.{uuid.uuid5(uuid.NAMESPACE_OID, json.dumps(['keras_nodules', *content], sort_keys=True)).int}"


def get_tracking_uid(scan_id: str, finding: Finding) -> str:
    """Gets the UID that identifies a nodule across timepoints.

    Args:
        scan_id: The id of the finding's scan.
        finding: The finding.

    Returns:
        `finding.tracking_uid` if it is set, and otherwise a UID derived from the scan and the position rounded to 1 mm.
    """
    rounded_position = [round(coordinate) for coordinate in finding.position_mm]
    return finding.tracking_uid or derive_uid("finding", scan_id, finding.kind, rounded_position)
