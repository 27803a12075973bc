"""Adds measurements, anatomical location, malignancy and attention to findings."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import ndimage

from keras_nodules import ct, tables
from keras_nodules.cad import measurement
from keras_nodules.cad.classification import PatchModel, get_malignancy, iter_patch_batches
from keras_nodules.cad.findings import Finding
from keras_nodules.cad.numbering import SliceNumbering
from keras_nodules.errors import UsageError

type _OutputsByRole = Mapping[str, Mapping[str, np.ndarray]]

_RESCALED_MASS_MM = 24
_TRUNCATION_VOLUME_RATIO = 1.5


def characterize_findings(
    findings: Sequence[Finding],
    scan: ct.Scan,
    models: Mapping[str, PatchModel],
    clinical_features: Mapping[str, float],
    lungs: ct.Lungs | None = None,
) -> list[Finding]:
    """Computes each finding's measurements, location and model outputs.

    Args:
        findings: The findings. A mass must have its mask. The measurement model segments the others, and a nodule keeps
            a mask that it came with only if that is much larger.
        scan: The scan, at 1 mm.
        models: The models by role: any of `meter`, `malignancy` and `reducer`.
        clinical_features: The patient's features, for models that take them.
        lungs: The lung mask, for `side` and `zone`.

    Returns:
        Copies of `findings` with the computed fields, in the same order.
    """
    if not findings:
        return []
    model_outputs = _iter_model_outputs(scan, findings, models, clinical_features)
    locations = _locate_positions(scan, [finding.position_mm for finding in findings], lungs)
    return [
        dataclasses.replace(finding, **_compute_fields(finding, scan, outputs), **location)
        for finding, outputs, location in zip(findings, model_outputs, locations, strict=True)
    ]


def measure(
    scan: ct.Scan, positions_mm: ArrayLike, models: Mapping[str, PatchModel | None], lungs: ct.Lungs | None = None
) -> list[Finding]:
    """Segments and characterizes the structure at each position.

    The measurement model always returns a mask, and no model checks that a nodule is present.

    Args:
        scan: The scan, at 1 mm.
        positions_mm: LPS positions, of shape (n, 3).
        models: The models by role: `meter`, and optionally `malignancy` and `reducer`.
        lungs: The lung mask, for `side` and `zone`.

    Returns:
        A finding for each position, moved to the centroid of its mask, with a `probability` of 1.

    Raises:
        InputError: A position is outside the scan.
        UsageError: `models` has no `meter`.

    Example:
        >>> (finding,) = cad.measure(scan, [(56, 86, -116)], {"meter": cad.view("nodule_meter")})
    """
    predictors = {role: model for role, model in models.items() if model is not None}
    if "meter" not in predictors:
        raise UsageError(f"models must have the key 'meter'; received {', '.join(predictors) or 'no model'}")
    first_pass = characterize_findings(_build_point_findings(positions_mm), scan, {"meter": predictors["meter"]}, {})
    centroids = [finding.mask.positions().mean(axis=0) for finding in first_pass if finding.mask]
    return characterize_findings(_build_point_findings(centroids), scan, predictors, {}, lungs)


def _build_point_findings(positions_mm: ArrayLike) -> list[Finding]:
    return [Finding((x, y, z), 0.0, 1.0) for x, y, z in np.reshape(positions_mm, (-1, 3)).astype(float).tolist()]


def _iter_model_outputs(
    scan: ct.Scan, findings: Sequence[Finding], models: Mapping[str, PatchModel], clinical_features: Mapping[str, float]
) -> Iterator[_OutputsByRole]:
    """Yields the outputs of all models for each finding."""
    remaining_findings = iter(findings)
    for patches in iter_patch_batches(scan, [finding.position_mm for finding in findings]):
        for patch, finding in zip(patches, remaining_findings, strict=False):
            if finding.kind == "mass":
                patch[..., 0] = _extract_rescaled_patch(scan, finding, len(patch))
        outputs_by_role, outputs_by_digest = {}, dict[str, Any]()
        # The measurement model runs first, since another model may embed it and reuse its outputs.
        for role in sorted(models, key=lambda role: role != "meter"):
            outputs = models[role].predict(patches, [clinical_features] * len(patches), outputs_by_digest)
            outputs_by_role[role] = outputs_by_digest[models[role].digest] = outputs
        for index in range(len(patches)):
            yield {
                role: {name: values[index] for name, values in outputs.items()}
                for role, outputs in outputs_by_role.items()
            }


def _extract_rescaled_patch(scan: ct.Scan, mass: Finding, patch_size: int) -> np.ndarray:
    """Downscales a mass to a large nodule. At full size its boundary is outside the patch, and it scores as benign."""
    scale = max(1, mass.diameter_mm / _RESCALED_MASS_MM)
    corner = scan.grid.to_index(mass.position_mm)[0] - scale * (patch_size - 1) / 2
    return ndimage.affine_transform(scan.voxels, scale * np.eye(3), corner, (patch_size,) * 3, order=1, cval=ct.AIR)


def _compute_fields(finding: Finding, scan: ct.Scan, outputs: _OutputsByRole) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    if finding.kind == "mass" and finding.mask:
        fields = measurement.measure_mass(scan, finding.mask)
    elif "meter" in outputs:
        fields = measurement.measure_nodule(scan, finding.position_mm, outputs["meter"])
        # The measurement model is the more precise, but it truncates a lesion that is attached or leaves its patch.
        if finding.mask and finding.mask.volume_mm3 > _TRUNCATION_VOLUME_RATIO * fields["volume_mm3"]:
            fields = measurement.measure_mass(scan, finding.mask)
    if "malignancy" in outputs:
        fields["malignancy"] = get_malignancy(outputs["malignancy"]).item()
        if "traits" in outputs["malignancy"]:
            fields |= zip(tables.LIDC_CHARACTERISTICS, outputs["malignancy"]["traits"].tolist(), strict=True)
    if "reducer" in outputs and finding.kind != "mass":
        fields["attention"] = outputs["reducer"].get("attention")
    return fields


def _locate_positions(scan: ct.Scan, positions_mm: ArrayLike, lungs: ct.Lungs | None) -> list[dict[str, Any]]:
    """Returns the `image`, and with `lungs` the `side` and `zone`, of each position."""
    columns: dict[str, Sequence[object]] = {"image": SliceNumbering.from_scan(scan).get_numbers(positions_mm)}
    if lungs is not None:
        columns |= {"side": lungs.sides(positions_mm), "zone": lungs.zones(positions_mm)}
    return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
