"""The inputs and outputs of the guidelines, and the volume doubling time."""

import dataclasses
import math
from collections.abc import Iterable, Mapping

TYPES = ("solid", "part-solid", "non-solid", "calcified")
DAYS_PER_YEAR = 365
EARLY_VISIT_DAYS = 14
"""The days by which a follow-up scan may precede the recommended interval."""
REPEATABILITY = 1.25
"""The volume ratio that two scans of a nodule on the same day may show. BTS and NELSON define growth as more."""


@dataclasses.dataclass(frozen=True)
class Nodule:
    """A nodule's measurements at one timepoint.

    Attributes:
        size_mm: The mean of the long and short axes.
        types: The possible types, from `TYPES`.
        core_mm: The diameter of the solid component, if the nodule may be part-solid.
        long_mm: The long axis, or None if unknown.
        volume_mm3: The volume, or None if unknown.
    """

    size_mm: float
    types: tuple[str, ...] = ("solid",)
    core_mm: float = 0.0
    long_mm: float | None = None
    volume_mm3: float | None = None

    @property
    def solid_mm(self) -> float:
        """The diameter of the solid component: 0 for a non-solid nodule, and `size_mm` for a solid one."""
        if "part-solid" in self.types:
            return self.core_mm
        return 0.0 if self.types == ("non-solid",) else self.size_mm

    @property
    def is_benign_calcification(self) -> bool:
        """Whether it is calcified and under 8 mm. Cancers can calcify, so a larger one counts as solid."""
        return self.types == ("calcified",) and self.size_mm < 8

    def get_volume(self) -> float:
        """Returns `volume_mm3` or, if that is unknown, the volume of a sphere of `size_mm`."""
        return self.volume_mm3 or math.pi / 6 * self.size_mm**3

    def compute_growth_mm(self, prior: Nodule) -> float:
        """Returns the increase in `size_mm` since `prior`. It is 0 if both volumes are known and show no growth.

        The axes alone are sensitive to segmentation noise.
        """
        if self.volume_mm3 and prior.volume_mm3 and self.volume_mm3 < REPEATABILITY * prior.volume_mm3:
            return 0.0
        return round(self.size_mm - prior.size_mm, 1)

    def compute_solid_growth_mm(self, prior: Nodule) -> float:
        """Returns the increase in the solid component since `prior`. It is 0 unless this nodule may be part-solid."""
        return round(self.core_mm - prior.solid_mm, 1) if "part-solid" in self.types else 0.0


@dataclasses.dataclass(frozen=True)
class Visit:
    """A nodule on a prior scan.

    Attributes:
        days_ago: The interval from that scan to the current one.
        nodule: The measurements on that scan.
        category: The Lung-RADS category assigned on that scan.
    """

    days_ago: float
    nodule: Nodule
    category: str


@dataclasses.dataclass(frozen=True, order=True)
class Recommendation:
    """A guideline's next step for one nodule. Recommendations of one guideline are ordered by urgency.

    Attributes:
        urgency: The rank among that guideline's recommendations, from 0.
        text: The next step.
    """

    urgency: int
    text: str


def select_most_urgent(texts: Mapping[str, str], keys: Iterable[str]) -> Recommendation:
    """Returns the most urgent recommendation of `keys`. `texts` maps each key to its text, by ascending urgency."""
    return max(Recommendation(list(texts).index(key), texts[key]) for key in keys)


def compute_doubling_days(prior_mm3: float, current_mm3: float, days: float) -> float:
    """Computes the volume doubling time, assuming exponential growth.

    Args:
        prior_mm3: The volume on the prior scan.
        current_mm3: The volume on the current scan.
        days: The interval between the scans.

    Returns:
        The doubling time in days: negative if the nodule shrank, and infinite if its volume is unchanged.
    """
    log_ratio = math.log(current_mm3 / prior_mm3)
    return days * math.log(2) / log_ratio if log_ratio else math.inf
