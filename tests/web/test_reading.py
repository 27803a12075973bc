"""Reading a served scan page, in a browser."""

import dataclasses
import shutil
import threading

import numpy as np
import pytest
import SimpleITK as sitk
from scipy import ndimage

from keras_nodules import cad, ct
from keras_nodules.errors import InputError
from keras_nodules.metrics import consensus
from keras_nodules.web.voxel_cache import VoxelCache
from tests.report.browsing import (
    LEFT,
    RIGHT,
    click,
    drag,
    enter_reader_name,
    find_all,
    find_element,
    get_text,
    has_unload_warning,
    press_keys,
    press_undo,
    print_to_text,
    read_pixels,
    wait_until,
)
from tests.report.conftest import build_sphere_finding
from tests.report.page_helpers import list_decisions

pytestmark = pytest.mark.slow

NODULE_FRACTIONS = np.array([91.5 / 120, 62.6 / 87.5])


@pytest.fixture
def start_reading(open_page):
    def open_as_reader(driver, base_url, path, reader="Ann"):
        open_page(driver, base_url, path)
        enter_reader_name(driver, reader)
        wait_until(lambda: get_text(driver, "#reader-name"))
        driver.execute_script("document.activeElement.blur()")

    return open_as_reader


def wait_until_saved(driver):
    wait_until(lambda: get_text(driver, "#save-status").startswith(("Saved", "Finished")))


def read_volume_pixels(driver):
    wait_until(lambda: not find_all(driver, "#volume.loading"))
    return read_pixels(find_element(driver, "#volume canvas"))[..., 0]


def locate_bead(driver):
    """Returns the centroid of the saturated pixels, as fractions of the image's width and height."""
    grey = read_volume_pixels(driver)
    return (np.array(ndimage.center_of_mass(grey == 255)) + 0.5)[::-1] / grey.shape[::-1]


def finish_reading(driver):
    click(find_element(driver, "#finish"))
    wait_until(lambda: get_text(driver, "#reader-conclusion"))


def test_finished_readings_give_conclusion_report_and_disagreements(
    chromium, firefox, start_server, start_reading, scan_path, service, bead
):
    base_url, ann, bob = start_server(), chromium, firefox
    service.store.save_identifiers("1.2.3", {"patient_id": "P7", "study_date": "2026-03-01"})
    start_reading(ann, base_url, scan_path)
    start_reading(bob, base_url, scan_path, "Bob")
    press_keys(ann, "n4ws" + RIGHT * 8 + "m")
    click(find_element(ann, "#volume .viewport"), *locate_bead(ann))
    wait_until(lambda: "6.5 x 5.5 mm" in get_text(ann, "#added-rows"))
    click(find_element(ann, "#finding-2 [value=rejected]"))
    finish_reading(ann)
    press_keys(bob, "nrnr")
    wait_until_saved(bob)
    assert "Ann" not in get_text(bob, "main")
    finish_reading(bob)
    assert [get_text(bob, f"#{name}-conclusion .category") for name in ("model", "reader")] == ["4A", "1"]
    assert get_text(bob, "#finding-1 .other-readers") == "Ann: accepted, suspicion 4"
    assert [row.get_dom_attribute("id") for row in find_all(bob, "tr.disputed")] == ["row-1"]
    assert "2 disagreements" in get_text(bob, "#other-readers")
    click(find_element(bob, "#other-readers button"))
    wait_until(lambda: [label.text for label in find_all(bob, "#volume text.other")] == ["Ann"])
    press_keys(bob, "pr")
    assert "Reopen" in get_text(bob, "#message")
    ann.execute_script("window.print = () => {}")
    click(find_element(ann, "#print-report"))
    sheet, _ = print_to_text(ann)
    assert all(text in sheet for text in ["P7, 2026-03-01", "Ann, finished", "6.5 x 5.5 mm", "Recommendation"])
    assert "Nodule score" not in sheet
    assert "6.5 x 5.5 mm, Lung-RADS 3 (added)" in find_element(ann, "#report-text").get_property("value")


@pytest.mark.parametrize(("orientation", "shape"), [("RAI", (70, 120)), ("PRS", (70, 120)), ("LIP", (50, 120))])
def test_stored_orientations_are_shown_in_radiological_convention(
    orientation, shape, browser, start_server, open_page, service, findings, image, bead
):
    path = service.output.with_name("oriented.nii")
    sitk.WriteImage(sitk.DICOMOrient(image, orientation), path)
    open_page(browser, start_server(), service.add_result(findings, ct.find(path)[0][0]))
    is_axial = orientation != "LIP"
    press_keys(browser, "nws" + (RIGHT * 8 if is_axial else LEFT * 6))
    row_fraction = (bead[1] + 20.625) / 87.5 if is_axial else (-22 - bead[2]) / 100
    assert read_volume_pixels(browser).shape == shape
    np.testing.assert_allclose(locate_bead(browser), [(bead[0] + 60.5) / 120, row_fraction], atol=0.005)
    assert "".join(side.text for side in find_all(browser, "#volume .side")) == ("RLAP" if is_axial else "RLSI")


def test_nodule_added_in_slab_is_rated_during_measurement(
    browser, start_server, start_reading, scan_path, service, bead
):
    is_released, requests = threading.Event(), []

    def measure_when_released(_, points_mm):
        requests.append(points_mm)
        assert is_released.wait(120)
        return build_sphere_finding(bead, 6.0, probability=1.0)

    service.measure = measure_when_released
    start_reading(browser, start_server(), scan_path)
    press_keys(browser, "nws" + RIGHT * 4)
    assert read_volume_pixels(browser).max() < 255
    press_keys(browser, "iiim")
    click(find_element(browser, "#volume .viewport"), *locate_bead(browser))
    press_keys(browser, "5")
    assert list_decisions(browser) == ["undecided", "undecided", "accepted, suspicion 5"]
    click(find_element(browser, "#finish"))
    question = browser.switch_to.alert
    assert all(text in question.text for text in ["still running", "not decided on findings 1, 2"])
    question.dismiss()
    click(find_element(browser, "#finding-2 [value=rejected]"))
    is_released.set()
    wait_until(lambda: find_all(browser, "#added-1 .plane path"))
    assert find_element(browser, ".current").get_dom_attribute("id") == "finding-2"
    np.testing.assert_allclose(requests[0], [bead], atol=2.1)
    wait_until_saved(browser)
    annotation = service.store.list_readings("1.2.3")[0].annotations[-1]
    assert (*dataclasses.astuple(annotation)[:4], annotation.finding.size) == (bead, 6, "accepted", 5, "7.0 x 5.5 mm")
    browser.refresh()
    wait_until(lambda: find_all(browser, "#added-1 .plane path") and get_text(browser, "#added-rows").count("\t3\t"))


def test_drawn_diameter_is_segmented_in_panned_view(browser, start_server, start_reading, scan_path, service, findings):
    requests = []

    def measure_diameter(_, points_mm):
        requests.append(points_mm)
        if len(points_mm) == 1:
            raise InputError(None, "no lesion")
        return build_sphere_finding((30.0, 42.0, -51.0), 16.0, probability=1.0)

    service.measure = measure_diameter
    start_reading(browser, start_server(), scan_path)
    viewport = find_element(browser, "#volume .viewport")
    press_keys(browser, "nzz")
    read_volume_pixels(browser)
    drag(viewport, (0.5, 0.5), (0.6, 0.4))
    press_keys(browser, "l")
    drag(viewport, (0.4, 0.4), (0.8, 0.4))
    click(find_element(browser, "#finding-1 [value=segment]"))
    wait_until(lambda: list_decisions(browser)[0] == "accepted, corrected to solid, 17.0 x 15.5 mm, Lung-RADS 4B")
    np.testing.assert_allclose(requests[0], np.add(findings[0].position_mm, [(-6, 0, 0), (6, 0, 0)]), atol=0.3)
    press_undo(browser)
    press_keys(browser, "zm")
    click(viewport, 0.2, 0.2)
    wait_until(lambda: "not segmented: no lesion" in get_text(browser, "#message"))
    click(viewport, *NODULE_FRACTIONS)
    press_keys(browser, "r")
    wait_until_saved(browser)
    annotations = service.store.list_readings("1.2.3")[0].annotations
    assert [(item.verdict, item.diameter_mm, item.finding) for item in annotations[::2]] == [
        ("rejected", 10, None),
        ("accepted", None, None),
    ]


def test_click_that_is_segmented_as_existing_finding_selects_it(
    browser, start_server, start_reading, scan_path, service, findings
):
    service.measure = lambda *_: findings[0]
    start_reading(browser, start_server(), scan_path)
    press_keys(browser, "nm")
    read_volume_pixels(browser)
    click(find_element(browser, "#volume .viewport"), *NODULE_FRACTIONS + np.array([7 / 120, 0]))
    wait_until(lambda: "is finding 1" in get_text(browser, "#message"))
    press_keys(browser, "a")
    assert list_decisions(browser) == ["accepted", "undecided"]


def test_volume_is_blank_during_outage_and_recovers(browser, start_server, open_page, scan_path, monkeypatch):
    is_available, read_slice = threading.Event(), VoxelCache.read_slice

    def read_if_available(*arguments):
        if not is_available.is_set():
            raise OSError(5, "I/O error")
        return read_slice(*arguments)

    monkeypatch.setattr(VoxelCache, "read_slice", read_if_available)
    open_page(browser, start_server(), scan_path)
    for _ in range(2):  # The first request, and a slice far from those that have arrived.
        wait_until(lambda: "Retrying" in get_text(browser, "#volume .caution"))
        assert not read_pixels(find_element(browser, "#volume canvas")).any()
        is_available.set()
        assert read_volume_pixels(browser).any()
        is_available.clear()
        press_keys(browser, "n")


def test_decisions_are_matched_by_position_after_reprocessing(
    browser, start_server, start_reading, scan_path, service, findings, source
):
    base_url = start_server()
    start_reading(browser, base_url, scan_path)
    press_keys(browser, "nrn3")
    wait_until_saved(browser)
    browser.get("about:blank")
    moved, new = cad.Finding((32.0, 41.0, -50.0), 9.0, 0.7), cad.Finding((0.0, 0.0, -60.0), 5.0, 0.9)
    service.add_result(dataclasses.replace(findings, candidates=(new, moved)), source)
    shutil.rmtree(source.list_files()[0].parent)
    start_server.stop()
    start_reading(browser, start_server(), scan_path)
    wait_until(lambda: find_all(browser, "#volume.unavailable"))
    assert list_decisions(browser) == ["undecided", "rejected", "accepted, suspicion 3"]
    assert "-40.1, 0.0, -100.4" in get_text(browser, "#added")
    press_keys(browser, "nna")
    wait_until_saved(browser)
    labels = consensus.compute_consensus(consensus.load_feedback([service.output])).sort_values("coordX")
    assert labels["outcome"].tolist() == ["accepted", "unreviewed", "accepted"]


def test_save_is_retried_and_stale_tab_is_reloaded(
    browser, start_server, open_page, start_reading, scan_path, service, find_free_ports
):
    (port,) = find_free_ports(1)
    open_page(browser, base_url := start_server(port=port), scan_path)
    press_keys(browser, "na")
    assert get_text(browser, "#message") == "Type your name first."
    start_reading(browser, base_url, scan_path)
    start_server.stop()
    press_keys(browser, "nanr")
    wait_until(lambda: "NOT SAVED" in get_text(browser, "#save-status"))
    assert has_unload_warning(browser)
    start_server(port=port)
    wait_until_saved(browser)
    assert not has_unload_warning(browser)
    (reading,) = service.store.list_readings("1.2.3")
    assert [annotation.verdict for annotation in reading.annotations] == ["accepted", "rejected"]
    service.store.save_reading(dataclasses.replace(reading, annotations=reading.annotations[1:]))
    press_keys(browser, "a")
    wait_until(lambda: "was not saved" in get_text(browser, "#message"))
    assert list_decisions(browser) == ["undecided", "rejected"]
