"""Reader decisions on the offline scan page, and the feedback file that it exports."""

import dataclasses
import shutil
import subprocess

import numpy as np
import pandas as pd
import pytest

from keras_nodules import cad, tables
from keras_nodules.data.labels import read_labels
from keras_nodules.metrics import consensus
from tests.report.browsing import (
    DOWN,
    ENTER,
    ESCAPE,
    PAGE_DOWN,
    RIGHT,
    TAB,
    click,
    drag,
    enter_reader_name,
    find_all,
    find_element,
    get_text,
    has_unload_warning,
    press_keys,
    press_undo,
    scroll_to,
    wait_until,
)
from tests.report.page_helpers import (
    MARKUP,
    REVIEW_REASON,
    enter_size,
    get_marker_centre,
    list_decisions,
    select_option,
)

pytestmark = pytest.mark.slow

HEADER = "seriesuid,coordX,coordY,coordZ,diameter_mm,reader,verdict,malignancy,fully_read,saved,type"
GERMAN_SETTINGS = """<oor:items xmlns:oor="http://openoffice.org/2001/registry">
<item oor:path="/org.openoffice.Setup/L10N">
<prop oor:name="ooSetupSystemLocale" oor:op="fuse"><value>de-DE</value></prop></item></oor:items>"""


@pytest.fixture
def download_feedback(browser, tmp_path):
    def download_file():
        click(find_element(browser, "#download"))
        saved = wait_until(lambda: [path for path in browser.downloads.glob("*_feedback_*.csv") if path.stat().st_size])
        return saved[0].move(tmp_path / f"{len(list(tmp_path.glob('*.csv')))}.csv")

    return download_file


def read_rows(path):
    """Returns the data rows of a feedback file, without the timestamp and the type."""
    return [line.rsplit(",", 2)[0] for line in path.read_text("utf-8").splitlines()[1:]]


def test_scan_without_findings_shows_warnings_and_exports_single_row(open_page, browser, download_feedback):
    body = open_page(cad.Findings("clean", (), 0.5, (REVIEW_REASON,), seen=True))
    for expected in ["scored 0.50 or more", REVIEW_REASON, "trained on this scan", "0 incomplete"]:
        assert expected in body.text
    click(find_element(body, "[name=fully_read]"))
    enter_reader_name(browser, "NA")
    path = download_feedback()
    assert path.read_text("utf-8").splitlines()[0] == HEADER
    assert read_rows(path) == ["clean,,,,,NA,,,yes"]


def test_shortcuts_set_decisions_and_arrow_keys_do_not(each_browser, open_page, browser):
    open_page()
    press_keys(browser, "n4nr5")
    assert list_decisions(browser) == ["accepted, suspicion 4", "rejected, suspicion 5"]
    for button in ["[value=rejected]", "[value='5']"]:
        click(find_element(browser, f"#finding-2 {button}"))
        press_keys(browser, DOWN + RIGHT + PAGE_DOWN)
    assert list_decisions(browser) == ["accepted, suspicion 4", "rejected, suspicion 5"]
    press_keys(browser, "up")
    assert list_decisions(browser) == ["accepted, suspicion 4", "undecided"]
    focus_labels = []
    for _ in range(5):
        press_keys(browser, TAB)
        focused = browser.switch_to.active_element
        assert focused.value_of_css_property("outline-style") == "solid"
        focus_labels.append((focused.get_dom_attribute("aria-label") or focused.text).split()[0])
    assert focus_labels == ["Axial", "Coronal", "Sagittal", "Accept", "Reject"]


def test_reader_name_and_decisions_persist_across_reload_and_navigation(
    each_browser, open_page, browser, findings, image
):
    open_page(dataclasses.replace(findings, scan_id="second", candidates=findings.candidates[1:]))
    open_page()
    press_keys(browser, "nr")
    enter_reader_name(browser, "Ann")
    browser.refresh()
    assert list_decisions(browser) == ["rejected", "undecided"]
    enter_reader_name(browser, "Bob")
    assert list_decisions(browser) == ["undecided"] * 2
    enter_reader_name(browser, "Ann")
    find_element(browser, "[rel=next]").click()
    wait_until(lambda: get_text(browser, "#reader-name") == ", Ann" and browser.title == "second")
    find_element(browser, "[rel=next]").click()
    wait_until(lambda: "last scan" in get_text(browser, "#message"))
    find_element(browser, "#scans a").click()
    wait_until(lambda: list_decisions(browser) == ["rejected", "undecided"])
    find_element(browser, "header a").click()
    wait_until(lambda: get_text(browser, "#scans"))


def test_added_nodules_are_exported_and_latest_export_takes_precedence(
    open_page, browser, download_feedback, slices, read_dicom, bead, tmp_path
):
    def submit_position(system, *numbers):
        select_option(browser, "[name=system]", system)
        for field, number in zip(find_all(browser, "#position-form input"), numbers, strict=True):
            field.clear()
            field.send_keys(str(number))
        press_keys(browser, ENTER)

    open_page(scan=read_dicom(slices))
    enter_reader_name(browser, " Ann ")
    press_keys(browser, "n2")
    axial = find_element(browser, "#finding-1 .plane")
    find_element(axial, "input").send_keys(RIGHT * 16 + "m")
    click(find_element(axial, ".viewport"), *(get_marker_centre(axial) + np.array([12, -8])) / 64)
    enter_size(browser, "#added-1", 6)
    submit_position("pixel", 10, 8, 50)
    submit_position("RAS", 20, -30, -100)
    assert "-20.0, 30.0, -100.0" in get_text(browser, "#added-3")
    submit_position("LPS", 0, 0, 500)
    assert "outside the scan" in get_text(browser, "#message")
    click(find_element(browser, "[name=fully_read]"))
    first = tables.read_feedback(download_feedback())
    np.testing.assert_allclose(first[tables.SPHERE][2:4], [(*bead, 6), (-50, -10, -121, np.nan)], atol=0.3)
    assert first["verdict"].tolist() == ["accepted", "", "accepted", "accepted", "accepted"]
    click(find_element(browser, "#finding-1 [value='4']"))
    click(find_element(browser, "#added-3 [name=remove]"))
    assert read_rows(download_feedback())[0] == "1.2.3,31.00,42.00,-51.00,10.00,Ann,accepted,4,yes"
    (tmp_path / "0.csv").touch()
    table = consensus.compute_consensus(consensus.load_feedback(list(tmp_path.glob("*.csv"))))
    assert (len(table), table["malignancy"].dropna().tolist()) == (4, [4])


def test_unload_warning_remains_until_download_is_confirmed(each_browser, open_page, browser, download_feedback):
    open_page()
    enter_reader_name(browser, "Ann")
    assert not has_unload_warning(browser)
    press_keys(browser, "na")
    download_feedback()  # The page cannot distinguish this from a blocked download.
    assert has_unload_warning(browser)
    find_element(browser, "#download-confirmation button").click()
    assert not has_unload_warning(browser)
    click(find_element(browser, "#finding-2 [value=rejected]"))
    assert has_unload_warning(browser)


def test_feedback_positions_survive_german_locale_spreadsheet(
    open_page, browser, findings, download_feedback, tmp_path
):
    if not shutil.which("soffice"):
        pytest.skip("needs soffice on PATH (Debian: libreoffice-calc)")
    open_page(dataclasses.replace(findings, scan_id="1.2.840.113619.2.55"))
    enter_reader_name(browser, "Jürgen")
    press_keys(browser, "n4nr")
    path = download_feedback()
    released = tmp_path / "released.csv"  # 0.2.0 wrote three decimals
    released.write_text(f"{HEADER.removesuffix(',saved,type')}\na,-40.123,10.456,-100.789,4.3,Ann,accepted,,no\n")
    german = ["--infilter=CSV:44,34,76,1,,1031", "--convert-to", "csv:Text - txt - csv (StarCalc):59,34,76,1,,1031"]
    (tmp_path / "profile" / "user").mkdir(parents=True)
    (tmp_path / "profile" / "user" / "registrymodifications.xcu").write_text(GERMAN_SETTINGS)
    profile = f"-env:UserInstallation={(tmp_path / 'profile').as_uri()}"
    subprocess.run(["soffice", profile, "--headless", *german, "--outdir", tmp_path / "de", path, released], check=True)
    assert ";" in (tmp_path / "de" / path.name).read_text()
    original, converted = (
        consensus.load_feedback([csv_path]).drop(columns=[".file", ".name"])
        for csv_path in (path, tmp_path / "de" / path.name)
    )
    pd.testing.assert_frame_equal(original, converted)
    with pytest.raises(ValueError, match="thousands"):
        consensus.load_feedback([tmp_path / "de" / released.name])


@pytest.mark.parametrize(
    ("scan_id", "reader"), [("=1+1", '@Zoë, "Dr"'), (" a\nb ", "'-x"), ("-5", "+1"), (MARKUP, "'")]
)
def test_page_and_feedback_file_escape_user_text(scan_id, reader, open_page, browser, download_feedback, tmp_path):
    body = open_page(cad.Findings(scan_id, (), 0.5, (MARKUP,), {MARKUP: {"name": MARKUP, "sha256": ""}}))
    assert body.text.count(MARKUP) >= 3
    enter_reader_name(browser, reader)
    path = download_feedback()
    ((*actual_ids, saved),) = tables.read_feedback(path)[["seriesuid", "reader", "saved"]].to_numpy().tolist()
    assert actual_ids == [scan_id, reader]
    row = [scan_id, "", "", "", "", reader, "", "", "no", saved, ""]
    tables.write(pd.DataFrame([row], columns=HEADER.split(",")), tmp_path / "a")
    assert path.read_text("utf-8") == (tmp_path / "a").read_text("utf-8")


def test_shortcuts_apply_to_finding_in_view_and_can_be_undone(each_browser, open_page, browser, findings):
    open_page(dataclasses.replace(findings, threshold=0.05))
    press_keys(browser, "na")
    scroll_to(find_element(browser, "#finding-3"))
    press_keys(browser, "r")
    assert list_decisions(browser) == ["accepted", "undecided", "rejected"]
    browser.execute_script("scrollTo(0, 0)")
    for expected in (["accepted", "undecided", "undecided"], ["undecided"] * 3):
        press_undo(browser)
        assert list_decisions(browser) == expected
    assert find_element(browser, ".current").get_dom_attribute("id") == "finding-1"


def test_added_nodule_is_a_finding_without_size_until_one_is_typed(each_browser, open_page, browser):
    axial = find_element(open_page(), "#finding-1 .plane")
    marker_fractions = get_marker_centre(axial) / 64
    press_keys(browser, "m")
    click(find_element(axial, ".viewport"), *marker_fractions + np.array([0.07, 0]))
    assert ("That is finding 1" in get_text(browser, "#message"), find_all(browser, "#added *")) == (True, [])
    press_keys(browser, "m")
    click(find_element(axial, ".viewport"), 0.8, 0.2)
    press_keys(browser, "5")
    assert "not measured" in get_text(browser, "#added-rows")
    enter_size(browser, "#added-1", 8)
    press_keys(browser, "4")
    assert list_decisions(browser) == ["undecided", "undecided", "accepted, suspicion 4"]
    find_element(browser, "#added-1 [name=long_mm]").send_keys("7" + ESCAPE + "3")
    assert "solid nodule, 8.0 mm" in get_text(browser, "#added-1 h2")
    assert [label.text for label in find_all(browser, ".overview text.added")] == ["+1", "+1"]
    assert "z = -51.0 mm" in get_text(browser, "#added-1 .plane")
    click(find_element(axial, ".viewport"), 0.8, 0.2)
    press_keys(browser, "2")
    assert list_decisions(browser) == ["undecided", "undecided", "accepted, suspicion 2"]
    click(find_element(browser, "#added-1 [name=remove]"))
    press_undo(browser)
    assert "8.0 mm" in get_text(browser, "#added-rows")


def test_ruler_and_type_corrections_reach_training_labels(open_page, browser, download_feedback):
    viewport = find_element(open_page(), "#finding-1 .plane .viewport")
    enter_reader_name(browser, "Ann")
    for action, end in [("long_mm", (0.75, 0.5)), ("short_mm", (0.5, 0.5))]:
        press_keys(browser, "l")
        drag(viewport, (0.25, 0.5), end)
        click(find_element(browser, f"#finding-1 [value={action}]"))
    assert float(find_element(viewport, "text.ruler").text.removesuffix(" mm")) == pytest.approx(16, abs=0.4)
    select_option(browser, "#finding-1 [name=type]", "non-solid")
    browser.refresh()
    assert list_decisions(browser)[0].startswith("accepted, corrected to non-solid, 3")
    options = {"annotations": [], "candidates": None, "excluded": [], "skip_unknown": False}
    labels, _ = read_labels({"1.2.3"}, feedback=[download_feedback()], **options)
    assert labels["1.2.3"].nodules[["diameter_mm", "texture"]].to_numpy() == pytest.approx(np.array([[24, 1]]), abs=0.4)
    click(find_element(browser, "#finding-1 [name=reset]"))
    assert list_decisions(browser)[0] == "accepted"


@pytest.mark.parametrize(("category", "is_unfolded"), [("3", False), ("4A", True)])
def test_uncertain_findings_are_folded_unless_suspicious(category, is_unfolded, open_page, browser, findings):
    probable = dataclasses.replace(findings[0], lung_rads="2")
    uncertain = dataclasses.replace(findings[1], confidence="uncertain", type="solid", lung_rads=category)
    open_page(findings.replace_findings([probable, uncertain]))
    assert f"{category} if the uncertain findings are confirmed" in get_text(browser, "#model-conclusion")
    assert [find_element(browser, name).is_displayed() for name in ("#row-2", "#finding-2 h2")] == [is_unfolded] * 2
    click(find_all(browser, ".overview .hit-target")[1])
    press_keys(browser, "r")
    assert list_decisions(browser) == ["undecided", "rejected"]
