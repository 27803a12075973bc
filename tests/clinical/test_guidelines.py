import dataclasses
import math
import operator

import pytest
from hypothesis import given
from hypothesis import strategies as st

from keras_nodules import cad, clinical
from keras_nodules.clinical import Nodule, Visit
from keras_nodules.errors import InputError, UsageError

FEMALE_FEATURES = {"age": 65, "sex": 1, "family_history": 0, "emphysema": 1}
NON_SOLID = ("non-solid",)


def build_part_solid(size, core):
    return Nodule(size, ("part-solid",), core)


def build_sphere(mm3):
    return Nodule((6 * mm3 / math.pi) ** (1 / 3))


def compute_baseline_category(nodule):
    return clinical.lung_rads(nodule.size_mm, nodule.types, nodule.core_mm)


def compute_category_after_visit(prior, current, days, change="stable"):
    return clinical.compute_follow_up_category(current, [Visit(days, prior, compute_baseline_category(prior))], change)


def get_next_step(findings, guideline="lung-rads"):
    return dataclasses.replace(findings, guideline=guideline).next_step


def test_guidelines_classify_8_mm_solid_nodule():
    nodule = Nodule((9.1 + 6.9) / 2)
    assert (compute_baseline_category(nodule), clinical.lung_rads_new(nodule)) == ("4A", "4B")
    assert clinical.fleischner([nodule]).startswith("CT at 6-12 months, then at 18-24")


def test_follow_up_category_rises_at_size_threshold_without_growth():
    assert clinical.compute_doubling_days(100, 150, 90) == pytest.approx(153.9, abs=0.05)
    assert (
        compute_baseline_category(build_sphere(100)),
        compute_category_after_visit(build_sphere(100), build_sphere(150), 90, "grown"),
    ) == ("2", "3")


def test_compute_doubling_days_handles_growth_shrinkage_and_no_change():
    assert clinical.compute_doubling_days(200, 260, 365) == pytest.approx(964.3, abs=0.05)
    assert (clinical.compute_doubling_days(200, 100, 30), clinical.compute_doubling_days(9, 9, 30)) == (-30, math.inf)


@pytest.mark.parametrize(
    ("nodule", "category"),
    [
        *[(Nodule(mm), name) for mm, name in [(3.9, "2"), (3.95, "3"), (5.9, "3"), (6, "4A"), (7.9, "4A"), (8, "4B")]],
        (build_part_solid(5.9, 2), "3"),
        (build_part_solid(6, 3.9), "4A"),
        (build_part_solid(9, 4), "4B"),
        (Nodule(29, NON_SOLID), "2"),
        (Nodule(30, NON_SOLID), "3"),
        (Nodule(5, ("calcified",)), "3"),
        (Nodule(9, ("calcified",)), "4B"),
        (Nodule(7, ("non-solid", "solid")), "4A"),
    ],
)
def test_lung_rads_new_applies_thresholds_by_type(nodule, category):
    assert clinical.lung_rads_new(nodule) == category


@pytest.mark.parametrize(
    ("prior", "current", "days", "change", "category"),
    [
        (Nodule(4), Nodule(5.5), 365, "grown", "2"),
        (Nodule(4), Nodule(5.6), 365, "grown", "4A"),
        (Nodule(4), Nodule(5.6), 730, "grown", "4A"),
        (Nodule(6.4), Nodule(8), 90, "grown", "4B"),
        (Nodule(10, volume_mm3=500), Nodule(11.6, volume_mm3=550), 90, "stable", "3"),
        (build_part_solid(10, 2), build_part_solid(10, 3.6), 180, "stable", "4A"),
        (build_part_solid(10, 3), build_part_solid(10, 5), 180, "stable", "4B"),
        (Nodule(10, NON_SOLID), build_part_solid(10, 1), 365, "stable", "4A"),
        (Nodule(10, NON_SOLID), Nodule(20, NON_SOLID), 365, "grown", "2"),
        (Nodule(31, NON_SOLID), Nodule(31, NON_SOLID), 180, "stable", "2"),
        (Nodule(7), Nodule(7), 90, "stable", "3"),
        (Nodule(7), Nodule(7), 180, "stable", "2"),
        (Nodule(7), Nodule(7.9), 180, "grown", "3"),
        (Nodule(10), Nodule(10), 30, "stable", "4A"),
        (Nodule(10), Nodule(10), 90, "stable", "3"),
        (Nodule(16), Nodule(16), 365, "stable", "4B"),
        (Nodule(16), Nodule(5), 90, "shrunk", "3"),
    ],
)
def test_follow_up_category_after_single_visit(prior, current, days, change, category):
    assert compute_category_after_visit(prior, current, days, change) == category


@pytest.mark.parametrize(
    ("visits", "size", "category"),
    [
        ([(730, 4, "2"), (365, 4.9, "2")], 5.8, "4B"),
        ([(730, 4, "2"), (365, 4, "2")], 5.4, "2"),
        ([(180, 4, "2"), (90, 4.9, "2")], 5.8, "4A"),
        ([(180, 4, "2"), (90, 5.8, "4A")], 5.8, "3"),
        ([(730, 4, "2"), (365, 4, "2")], 5.8, "4A"),
        ([(180, 7, "3"), (90, 7, "3")], 7, "2"),
        ([(180, 10, "4A"), (90, 10, "3")], 10, "3"),
        ([(270, 10, "4A"), (180, 10, "3")], 10, "2"),
    ],
)
def test_follow_up_category_accumulates_growth_and_stability_over_visits(visits, size, category):
    prior_visits = [Visit(days, Nodule(mm), name) for days, mm, name in visits]
    assert clinical.compute_follow_up_category(Nodule(size), prior_visits) == category


@pytest.mark.parametrize(
    ("nodules", "expected_text"),
    [
        ([], "No routine follow-up."),
        ([Nodule(5.4)], "12 months is an option"),
        ([Nodule(5.5), Nodule(7, ("calcified",))], "6-12 months, then at 18-24"),
        ([Nodule(8.5)], "PET/CT"),
        ([Nodule(7), Nodule(4)], "3-6 months, then at 18-24"),
        ([Nodule(25), Nodule(3)], "CT at 3 months, PET/CT or tissue sampling"),
        ([build_part_solid(28, 20)], "PET/CT, biopsy or resection"),
        ([Nodule(5, NON_SOLID)], "No routine follow-up."),
        ([Nodule(12, NON_SOLID)], "every two years"),
        ([build_part_solid(9, 5)], "yearly"),
        ([build_part_solid(9, 6)], "highly suspicious"),
        ([build_part_solid(5, 2), Nodule(4, NON_SOLID)], "two and four years"),
        ([build_part_solid(7, 2), Nodule(4, NON_SOLID)], "most suspicious"),
    ],
)
def test_fleischner_matches_guideline_table(nodules, expected_text):
    assert expected_text in clinical.fleischner(nodules)


def test_fleischner_applies_exclusions_and_growth():
    assert all(
        "not apply" in clinical.fleischner([], clinical_features=clinical_features)
        for clinical_features in ({"age": 34}, {"other_cancer": 1})
    )
    assert "6-12" in clinical.fleischner([Nodule(7)], clinical_features={"age": 35, "other_cancer": 0})
    for prior, current, expected_text in [
        (Nodule(3), Nodule(5), "has grown"),
        (build_part_solid(14, 3), build_part_solid(14, 10), "PET/CT, biopsy or resection"),
        (build_part_solid(14, 3), build_part_solid(14, 5), "PET/CT, biopsy or resection"),
        (build_part_solid(14, 3), build_part_solid(14, 4.9), "yearly"),
    ]:
        assert expected_text in clinical.recommend_fleischner(current, [current], [Visit(90, prior, "3")]).text


def compute_categories(days, sizes_mm, first_category):
    visits = [(days[0], Nodule(sizes_mm[0]), first_category)]
    for day, size_mm in zip(days[1:], sizes_mm[1:], strict=True):
        ratio = (size_mm / visits[-1][1].size_mm) ** 3
        change = "grown" if ratio >= 1.25 else "shrunk" if ratio <= 0.8 else "stable"
        history = [Visit(day - visit_day, nodule, category) for visit_day, nodule, category in visits]
        visits.append((day, Nodule(size_mm), clinical.compute_follow_up_category(Nodule(size_mm), history, change)))
    return [category for *_, category in visits]


def test_slow_growth_is_measured_from_smallest_earlier_visit():
    categories = compute_categories([0, 91, 274, 639, 1004, 1369, 1734], [8.2, 8.2, 8.3, 9.7, 11.1, 12.5, 13.9], "4A")
    assert categories == ["4A", "3", "2", "2", "4B", "4B", "4B"]
    assert compute_categories([0, 730], [8.2, 11.1], "2")[-1] == "4B"


def test_smaller_nodule_is_downgraded_from_4a_to_3():
    assert compute_categories([0, 91], [6.4, 5.8], clinical.lung_rads_new(Nodule(6.4))) == ["4A", "3"]


@pytest.mark.parametrize(
    ("nodule", "visits", "expected_text"),
    [
        (Nodule(5.3, volume_mm3=79), [], "Discharge"),
        (Nodule(5.3, volume_mm3=80), [], "CT at 3 months."),
        (Nodule(7, ("calcified",)), [], "Discharge"),
        (Nodule(8.4, volume_mm3=310), [], "may reach 10%"),
        (Nodule(25), [], "10% or more"),
        (build_sphere(150), [(90, build_sphere(100))], "400 days or less"),
        (Nodule(7, volume_mm3=200), [(400, Nodule(6, volume_mm3=100))], "400 days or less"),
        (Nodule(7, volume_mm3=200), [(600, Nodule(6, volume_mm3=100))], "400-600 days"),
        (build_sphere(260), [(365, build_sphere(200))], "over 600 days"),
        (build_sphere(120), [(90, build_sphere(100))], "12 months"),
        (build_sphere(120), [(365, build_sphere(100)), (275, build_sphere(110))], "stable after a year"),
        (Nodule(4.9, NON_SOLID), [], "Discharge"),
        (Nodule(20, NON_SOLID), [], "CT at 3 months."),
        (Nodule(5, NON_SOLID), [(90, Nodule(5, NON_SOLID))], "CT at 1, 2 and 4 years"),
        (build_part_solid(12, 3), [(90, Nodule(12, NON_SOLID))], "resection or non-surgical"),
    ],
)
def test_bts_uses_volume_doubling_time_and_brock_risk(nodule, visits, expected_text):
    history = [Visit(days, prior, "3") for days, prior in visits]
    assert expected_text in clinical.recommend_bts(nodule, history).text


@st.composite
def draw_nodules(draw):
    size_mm = draw(st.integers(20, 350)) / 10
    types = tuple(draw(st.lists(st.sampled_from(clinical.TYPES), min_size=1, max_size=2, unique=True)))
    return Nodule(size_mm, types, round(size_mm * draw(st.floats(0, 1)), 1), size_mm, math.pi / 6 * size_mm**3)


@st.composite
def draw_histories(draw):
    days = sorted(draw(st.sets(st.sampled_from([30, 90, 180, 365, 730, 1100]), max_size=3)), reverse=True)
    return [Visit(day, draw(draw_nodules()), draw(st.sampled_from(clinical.CATEGORIES[1:]))) for day in days]


@given(draw_nodules(), st.floats(1, 2), draw_histories(), st.sampled_from(["grown", "stable", "shrunk"]))
def test_larger_nodule_is_never_less_urgent(nodule, scale, history, change):
    def compute_urgencies(current):
        category = clinical.compute_follow_up_category(current, history, change) if history else "1"
        return [
            *map(clinical.CATEGORIES.index, [category, clinical.lung_rads_new(current)]),
            clinical.recommend_fleischner(current, [current, Nodule(4)], history).urgency,
            clinical.recommend_bts(current, history).urgency,
        ]

    size_mm = nodule.size_mm * scale
    larger = Nodule(size_mm, nodule.types, nodule.core_mm * scale, size_mm, nodule.volume_mm3 * scale**3)
    assert all(map(operator.ge, compute_urgencies(larger), compute_urgencies(nodule)))


@given(st.lists(draw_nodules(), min_size=1, max_size=3), draw_nodules())
def test_further_nodule_never_lowers_fleischner_urgency(nodules, further):
    for nodule in nodules:
        extended = clinical.recommend_fleischner(nodule, [*nodules, further])
        assert extended >= clinical.recommend_fleischner(nodule, nodules)


def build_findings(nodules, probabilities):
    candidates = [
        cad.Finding(
            (50 * index, 0, 0),
            nodule.size_mm,
            probability,
            type=nodule.types[0],
            other_types=nodule.types[1:],
            core_mm=nodule.core_mm,
            lung_rads=compute_baseline_category(nodule),
        )
        for index, (nodule, probability) in enumerate(zip(nodules, probabilities, strict=True))
    ]
    return cad.Findings("a", tuple(candidates), 0.02)


@given(draw_nodules(), draw_nodules(), st.sampled_from(["lung-rads", "bts"]))
def test_further_nodule_keeps_next_step_unless_it_decides(nodule, further, guideline):
    alone = get_next_step(build_findings([nodule], [0.9]), guideline)
    together = get_next_step(build_findings([nodule, further], [0.9, 0.8]), guideline)
    assert together == alone or "Decided by finding 2" in together
    if guideline == "bts":
        assert max(map(clinical.recommend_bts, [nodule, further])).text in together
    else:
        assert f"category {max(map(compute_baseline_category, [nodule, further]))}," in together


@pytest.mark.parametrize("guideline", clinical.GUIDELINES)
def test_uncertain_finding_changes_only_confirmation_request(guideline):
    alone = get_next_step(build_findings([Nodule(7)], [0.9]), guideline)
    assert alone.endswith("Decided by finding 1 (7.0 mm).")
    assert get_next_step(build_findings([Nodule(7), Nodule(7.5)], [0.9, 0.05]), guideline) == alone
    assert get_next_step(build_findings([Nodule(7), Nodule(9)], [0.9, 0.05]), guideline) == (
        f"{alone} Confirm or reject finding 2 (9.0 mm): it is uncertain, and would be Lung-RADS 4A."
    )


def test_brock_count_excludes_uncertain_findings():
    assessment = clinical.assess(0.5, clinical.Patient({"age": 65}))
    risks = [
        dataclasses.replace(build_findings([Nodule(9)] * 2, [0.9, other]), assessment=assessment).compute_brock_risks()
        for other in (0.05, 0.8)
    ]
    assert risks[0][0] == clinical.brock(Nodule(9), {"age": 65}, count=1)
    assert risks[1][0] == clinical.brock(Nodule(9), {"age": 65}, count=2)


def test_brock_matches_worked_examples():
    woman = clinical.brock(Nodule(10), FEMALE_FEATURES, upper_lobe=True, spiculated=True)
    assert (woman.low, woman.high) == pytest.approx((0.2692, 0.2692), abs=5e-5)
    clinical_features = {"age": 62, "sex": 0, "family_history": 0, "emphysema": 0}
    man = clinical.brock(Nodule(4), clinical_features, count=4, upper_lobe=False, spiculated=False)
    assert math.log(man.low / (1 - man.low)) == pytest.approx(-6.7892, abs=1e-6)
    assert (str(woman), str(man), man.unknown) == ("26.9%", "0.11%", ())
    assert (
        clinical.brock(Nodule(31), FEMALE_FEATURES)
        is clinical.brock(Nodule(5, ("calcified",)), FEMALE_FEATURES)
        is None
    )


@given(st.floats(3, 30), st.sets(st.sampled_from(list(FEMALE_FEATURES))), st.booleans(), st.booleans())
def test_brock_range_contains_risk_for_missing_inputs(size, known_names, upper, spiculated):
    exact = clinical.brock(Nodule(size), FEMALE_FEATURES, upper_lobe=upper, spiculated=spiculated)
    risk_range = clinical.brock(
        Nodule(size, ("solid", "part-solid"), 0, size + 1), {name: FEMALE_FEATURES[name] for name in known_names}
    )
    assert risk_range.low - 1e-12 <= exact.low == exact.high <= risk_range.high + 1e-12
    assert len(risk_range.unknown) == 7 - len(known_names)


def test_sex_and_emphysema_affect_only_brock_risk(read_patients):
    patient = read_patients("patient,Age,SEX,family history,emphysema\nP7,65,F,no,Yes")["1.2.3"]
    assert patient.reported == FEMALE_FEATURES
    assert list(patient.features()) == list(clinical.FEATURES)
    assert not {"sex", "emphysema"} & set(clinical.FEATURES)
    assessment = clinical.assess(0.5, patient)
    assert assessment.index == clinical.assess(0.5, clinical.Patient({"age": 65})).index
    assert [(item.label, item.value, item.effect) for item in assessment.facts[1:4:2]] == [
        ("Age in years", "65", "raises the index a little"),
        ("Sex", "female", "not counted"),
    ]
    finding = cad.Finding((0, 0, 0), 10, 0.9, type="solid", lung_rads="4A", lobe="upper")
    [risk] = cad.Findings("a", (finding,), 0.5, assessment=assessment).compute_brock_risks()
    assert (risk.high, risk.unknown) == (pytest.approx(0.2692, abs=5e-5), ("spiculation",))
    assert cad.Findings("a", (finding,), 0.5).compute_brock_risks() == [None]
    with pytest.raises(InputError, match="sex must be female, male"):
        read_patients("patient,sex\nP7,1")


def test_next_step_of_single_scan_follows_guideline():
    findings = (cad.Finding((0, 0, 0), 7, 0.9, type="solid", lung_rads="3"),)
    assert "3, provisional. Low-dose CT in 6 months." in get_next_step(cad.Findings("a", findings, 0.5))
    assert "12 months" in get_next_step(cad.Findings("a", (), 0.5))
    assert "6-12 months" in get_next_step(cad.Findings("a", findings, 0.5), "fleischner")
    for guideline in clinical.GUIDELINES:
        assert "Incomplete" in get_next_step(cad.Findings("a", findings, 0.5, ("a lung is cut off",)), guideline)
    assert get_next_step(cad.Findings("a", (cad.Finding((0, 0, 0), 7, 0.9),), 0.5)) == ""
    with pytest.raises(UsageError, match="lung-rads, fleischner"):
        get_next_step(cad.Findings("a", (), 0.5), "nelson")
