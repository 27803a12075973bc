"""Text that the report formats share. The DICOM SR embeds it, so an edit changes the SR's content-derived UIDs."""

from keras_nodules.cad import Finding, Findings
from keras_nodules.cad.findings import LUNG_RADS_DISCLAIMER

RESEARCH_NOTICE = "Research software, not a medical device."
SCORE_DISCLAIMER = "The nodule score estimates whether a mark is a nodule at all. It says nothing of cancer."
TRAINING_SCAN_WARNING = "The models trained on this scan, so it says nothing of how good they are."
NO_FINDINGS_DISCLAIMER = "That does not make the scan normal: nodules can be missed, and other disease is not reported."
RISK_DISCLAIMER = f"Malignancy is a model's score, not a diagnosis. {LUNG_RADS_DISCLAIMER}"
CAVEATS = (RESEARCH_NOTICE, SCORE_DISCLAIMER, RISK_DISCLAIMER)


def format_summary(findings: Findings) -> str:
    """Returns the counts of `findings` with the size range and threshold, so that zero does not imply a normal scan."""
    mass_count = len(findings.masses)
    nodule_count = len(findings) - mass_count
    count_text = f"{nodule_count} possible nodule{'s' * (nodule_count > 1)}" if nodule_count else "No nodule"
    nodule_text = f"{count_text} of 3-30 mm scored {findings.threshold:#.2g} or more."
    return f"{mass_count} possible mass{'es' * (mass_count > 1)}. {nodule_text}" if mass_count else nodule_text


def format_types(finding: Finding) -> str:
    """Returns the nodule type that determines the category of `finding`, followed by its other possible types."""
    alternatives = f" (or possibly {' or '.join(finding.other_types)})" if finding.other_types else ""
    return f"{finding.type or ''}{alternatives}"
