"""Finds the nodules on which the readers of a scan disagree."""

import dataclasses
from collections.abc import Sequence

from keras_nodules.assessment.readings import Annotation, Reading, match_annotations
from keras_nodules.cad import Findings


@dataclasses.dataclass(frozen=True)
class Disagreement:
    """A finding that one reader accepts and another rejects, or a nodule that not every reader added.

    Attributes:
        finding_index: The index of the model's finding, or None for an added nodule.
        annotations: By reader, the annotations that have a decision on it.
    """

    finding_index: int | None
    annotations: dict[str, Annotation]


def list_disagreements(findings: Findings, readings: Sequence[Reading]) -> list[Disagreement]:
    """Compares the finished readings of a scan.

    Args:
        findings: The result of inference on the scan.
        readings: Each reader's latest reading. Those that are not finished for `findings` are ignored.

    Returns:
        The disputed findings in their order, and then the disputed added nodules.
    """
    finished_readings = [reading for reading in readings if reading.is_finished_for(findings)]
    decisions: list[dict[str, Annotation]] = [{} for _ in findings]
    additions: list[dict[str, Annotation]] = []
    for reading in finished_readings:
        added = []
        for annotation, index in zip(
            reading.annotations, match_annotations(findings, reading.annotations), strict=True
        ):
            if index is not None and annotation.verdict:
                decisions[index][reading.reader] = annotation
            elif annotation.verdict == "accepted":
                added.append(annotation)
        first_annotations = [next(iter(group.values())) for group in additions]
        for annotation, index in zip(added, match_annotations(first_annotations, added), strict=True):
            if index is None:
                additions.append({reading.reader: annotation})
            else:
                additions[index][reading.reader] = annotation
    return [
        Disagreement(index, group)
        for index, group in enumerate(decisions)
        if len({annotation.verdict for annotation in group.values()}) > 1
    ] + [Disagreement(None, group) for group in additions if len(group) < len(finished_readings)]
