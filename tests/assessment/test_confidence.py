import dataclasses

import pytest

from keras_nodules import assessment, cad, clinical
from keras_nodules.assessment import Priority


def build_findings(*sizes_and_probabilities):
    candidates = tuple(
        cad.Finding((50 * index, 0, 0), size, probability, type="solid", lung_rads=clinical.lung_rads(size, ["solid"]))
        for index, (size, probability) in enumerate(sizes_and_probabilities)
    )
    return cad.Findings("a", candidates, 0.02)


@pytest.mark.parametrize(
    ("sizes_and_probabilities", "categories", "priority", "reason"),
    [
        ([(5, 0.9), (7, 0.05)], ("2", "3"), Priority.FINDINGS, "Solid nodule, 5.0 mm."),
        ([(7, 0.9), (9, 0.05)], ("3", "4A"), Priority.REVIEW, "Uncertain solid nodule, 9.0 mm."),
        ([(9, 0.9), (20, 0.05)], ("4A", "4B"), Priority.URGENT, "Solid nodule, 9.0 mm."),
        ([(5, 0.05)], ("1", "2"), Priority.FINDINGS, "Uncertain solid nodule, 5.0 mm."),
    ],
)
def test_uncertain_finding_raises_priority_only_to_review(sizes_and_probabilities, categories, priority, reason):
    conclusion = assessment.assess_scan(build_findings(*sizes_and_probabilities))
    assert (conclusion.lung_rads, conclusion.lung_rads_if_confirmed) == categories
    assert (conclusion.priority, conclusion.reason) == (priority, reason)


def test_uncertain_mass_ranks_for_review():
    mass = cad.Finding((0, 0, 0), 40, 0.05, kind="mass", type="solid", lung_rads="4B")
    assert assessment.assess_scan(dataclasses.replace(build_findings(), masses=(mass,))).priority is Priority.REVIEW


def test_accepted_uncertain_finding_sets_reader_category():
    findings = build_findings((5, 0.9), (9, 0.05))
    annotation = assessment.Annotation(findings[1].position_mm, 9, "accepted")
    findings_hash = assessment.hash_findings(findings)
    reading = assessment.Reading("a", "Reader", (annotation,), finished=True, findings_hash=findings_hash)
    reader = assessment.assess_scan(findings, reading=reading).reader
    assert (reader.lung_rads, reader.priority) == ("4A", Priority.URGENT)
    assert reader.next_step.endswith("Decided by the nodule (9.0 mm).")
