import dataclasses

import pytest

from keras_nodules import cad
from keras_nodules.store import serialization


def test_findings_lists_mass_and_keeps_merged_candidate_as_candidate():
    candidates = (cad.Finding((0, 0, 0), 20, 0.99, merged=True), cad.Finding((60, 0, 0), 5, 0.7))
    findings = cad.Findings("a", candidates, 0.5, masses=(cad.Finding((2, 0, 0), 45, 0.9, kind="mass"),))
    assert findings.table()[["finding", "kind"]].to_numpy().tolist() == [[1, "mass"], [2, "nodule"]]
    assert findings.table(candidates=True)["diameter_mm"].tolist() == [20, 5]
    assert findings.replace_findings(list(findings)) == findings


@pytest.mark.parametrize(("finding_category", "scan_category"), [(None, "0"), ("3", "0"), ("4A", "4A"), ("4B", "4B")])
def test_lung_rads_is_0_for_scan_needing_review_unless_finding_is_suspicious(finding_category, scan_category):
    findings = cad.Findings("a", (cad.Finding((0, 0, 0), 5, 0.9, lung_rads=finding_category),), 0.5)
    assert (findings.lung_rads, dataclasses.replace(findings, review=("truncated",)).lung_rads) == (
        finding_category,
        scan_category,
    )


def test_note_explains_low_category_with_high_malignancy():
    ground_glass = cad.Finding(
        (0, 0, 0), 20, 0.9, malignancy=0.9, type="non-solid", lung_rads="2", long_mm=24.0, short_mm=18.1
    )
    findings = cad.Findings("a", (ground_glass, dataclasses.replace(ground_glass, malignancy=0.2)), 0.5)
    assert "(non-solid, 21.1 mm)" in ground_glass.note
    assert ground_glass.note in str(findings)
    assert findings.table()["note"].notna().tolist() == [True, False]


def test_finding_accepts_only_three_positional_arguments():
    with pytest.raises(TypeError, match="positional"):
        cad.Finding((0, 0, 0), 5, 0.9, 0.4)


def test_uncertain_finding_counts_only_for_category_if_confirmed():
    probable = cad.Finding((0, 0, 0), 5, 0.9, type="solid", lung_rads="2")
    uncertain = cad.Finding((50, 0, 0), 9, 0.05, type="solid", lung_rads="4A")
    findings = cad.Findings("a", (probable, uncertain), 0.02)
    assert findings.table()["confidence"].tolist() == ["probable", "uncertain"]
    assert (findings.lung_rads, findings.lung_rads_if_confirmed) == ("2", "4A")
    assert cad.Findings("a", (uncertain,), 0.02).lung_rads == "1"
    assert [finding.needs_confirmation for finding in findings] == [False, True]


def test_finding_stored_without_confidence_derives_it_from_probability():
    rows = [{"position_mm": [0, 0, 0], "diameter_mm": 5, "probability": probability} for probability in (0.8, 0.03)]
    assert [serialization.deserialize_finding(row).confidence for row in rows] == ["probable", "uncertain"]
