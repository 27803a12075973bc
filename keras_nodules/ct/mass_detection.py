"""`masses`, the one function of this package that runs a model."""

import numpy as np

from keras_nodules.ct.lung_mask import Lungs
from keras_nodules.ct.scan import Scan


def masses(scan: Scan, lungs: Lungs) -> tuple[np.ndarray, np.ndarray]:
    """Detects the probable lesions of 30 mm or more with `lesion_net`. The first call imports TensorFlow.

    Args:
        scan: A scan at 1 mm.
        lungs: Its lung masks.

    Returns:
        (n, 3) positions and (n,) diameters in millimetres, largest first.

    Example:
        >>> positions, diameters = ct.masses(scan, ct.lungs(scan))
    """
    # The only import against the order of the packages: `ct.masses` is a documented name.
    from keras_nodules import cad

    findings = [
        finding
        for finding in cad.detect_lesions(scan, lungs).findings
        if finding.kind == "mass" and finding.is_probable
    ]
    positions = np.reshape([finding.position_mm for finding in findings], (-1, 3))
    return positions, np.array([finding.diameter_mm for finding in findings])
