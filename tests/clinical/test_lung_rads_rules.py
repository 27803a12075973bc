import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from keras_nodules import clinical
from keras_nodules.errors import UsageError


@pytest.mark.parametrize(
    ("nodule_type", "expected"),
    [
        ("solid", {5.94: "2", 5.95: "3", 7.9: "3", 8: "4A", 14.94: "4A", 14.95: "4B", 60: "4B"}),
        ("non-solid", {3: "2", 29.94: "2", 29.95: "3"}),
        ("calcified", {3: "1", 7.9: "1", 8: "4A", 15: "4B"}),
    ],
)
def test_lung_rads_uses_diameter_rounded_to_tenths(nodule_type, expected):
    assert {diameter: clinical.lung_rads(diameter, [nodule_type]) for diameter in expected} == expected


@pytest.mark.parametrize(
    ("diameter", "core", "category"),
    [(5.9, 5, "2"), (6, 0, "3"), (25, 5.9, "3"), (25, 5.96, "4A"), (25, 7.9, "4A"), (9, 8, "4B"), (7, 9, "4A")],
)
def test_lung_rads_classifies_part_solid_nodule_by_solid_component(diameter, core, category):
    assert clinical.lung_rads(diameter, ["part-solid"], core) == category


@given(st.floats(0, 40), st.floats(0, 10), st.floats(0, 12), st.sets(st.sampled_from(clinical.TYPES), min_size=1))
def test_lung_rads_is_monotonic_in_size_and_takes_highest_type(diameter, growth, core, types):
    def get_rank(*arguments):
        return clinical.CATEGORIES.index(clinical.lung_rads(*arguments))

    assert get_rank(diameter, iter(types), core) == max(
        get_rank(diameter, [nodule_type], core) for nodule_type in types
    )
    assert get_rank(diameter + growth, types, core + growth) >= get_rank(diameter, types, core)


@pytest.mark.parametrize(
    "arguments", [(5, []), (5, "solid"), (5, ["unknown"]), (math.nan, ["solid"]), (5, ["part-solid"], -1)]
)
def test_lung_rads_rejects_invalid_arguments(arguments):
    with pytest.raises(UsageError, match="received"):
        clinical.lung_rads(*arguments)
