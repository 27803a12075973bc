"""The text and the print and tablet layouts of the offline pages, in a browser."""

import dataclasses
import time

import pytest

from tests.report.browsing import (
    enter_reader_name,
    find_all,
    find_element,
    get_text,
    press_keys,
    print_to_text,
    scroll_to,
    wait_for_frame,
    wait_until,
)
from tests.report.page_helpers import REVIEW_REASON, list_decisions

pytestmark = pytest.mark.slow


def test_page_shows_scores_with_disclaimers(open_page):
    body = open_page()
    for expected in ["10.0 mm", "524 mm³", "0.81", "suspicion, not pathology", "4A provisional, as part-solid"]:
        assert expected in find_element(body, "#finding-1").text
    assert "Malignancy" not in find_element(body, "#finding-2").text
    assert "not a probability of cancer" in find_element(body, "#clinical").text
    assert not find_all(body, ".alert, .caution")


def test_page_shows_lidc_characteristics(open_page, findings):
    rated = dataclasses.replace(findings[0], texture=4.5, calcification=5.9, spiculation=3.21, lobulation=1.0)
    text = find_element(open_page(findings.replace_findings([rated])), "#finding-1").text
    assert all(expected in text for expected in ["spiculation 3.2, lobulation 1.0", "texture 4.5", "calcification 5.9"])


def test_print_layout_includes_review_reasons_and_decisions(each_browser, open_page, browser, findings, tmp_path):
    open_page(dataclasses.replace(findings, review=(REVIEW_REASON,)))
    enter_reader_name(browser, "Ann")
    press_keys(browser, "n4")
    pages = print_to_text(browser)
    assert REVIEW_REASON in pages[0]
    (finding_page,) = [page_text for page_text in pages if "Finding 1:" in page_text]
    assert all(
        expected in finding_page
        for expected in ["Sagittal: x = 31.0 mm", "Your decision: accepted, suspicion 4", "524 mm³"]
    )
    assert len(pages) > 2
    assert all("Scan 1.2.3" in page_text for page_text in pages[:-1])
    assert "Save as CSV" not in " ".join(pages)
    find_element(browser, "header a").click()
    wait_until(lambda: get_text(browser, "#scans"))
    assert all(expected in print_to_text(browser)[0] for expected in [REVIEW_REASON, "4A", "0.81", "+1.90"])


def test_tablet_layout_fits_viewport_and_supports_touch(open_page, browser, findings, request):
    def simulate_touch(element, down=0):
        def send_touch_event(kind, seconds, *points):
            # Explicit timestamps keep a tap from becoming a long press under CPU load.
            event = {"type": kind, "touchPoints": points, "timestamp": start_time + seconds}
            browser.execute_cdp_cmd("Input.dispatchTouchEvent", event)

        scroll_to(element)
        box, initial_scroll = browser.execute_script("return [arguments[0].getBoundingClientRect(), scrollY]", element)
        x, y, start_time = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2, time.time()
        send_touch_event("touchStart", 0, {"x": x, "y": y})
        for step in range(20, down + 1, 20):
            send_touch_event("touchMove", step / 200, {"x": x, "y": y + step})
            wait_for_frame(browser)
        send_touch_event("touchEnd", 0.05 + down / 100)
        wait_for_frame(browser)
        return lambda: initial_scroll - browser.execute_script("return scrollY")

    tablet = {"width": 768, "height": 1024, "deviceScaleFactor": 1, "mobile": True}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", tablet)
    browser.execute_cdp_cmd("Emulation.setTouchEmulationEnabled", {"enabled": True})
    request.addfinalizer(lambda: browser.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {}))
    request.addfinalizer(lambda: browser.execute_cdp_cmd("Emulation.setTouchEmulationEnabled", {"enabled": False}))
    axial = find_element(open_page(dataclasses.replace(findings, review=(REVIEW_REASON,))), "#finding-1 .plane")
    simulate_touch(find_element(browser, "#finding-1 [value=rejected]"))
    wait_until(lambda: list_decisions(browser)[0] == "rejected")
    simulate_touch(find_element(axial, ".viewport"))
    wait_until(lambda: find_all(browser, ".plane:focus-within"))
    assert simulate_touch(find_element(axial, ".viewport"), 60)() == 0
    assert "z = -54.0 mm" in axial.text
    assert wait_until(simulate_touch(find_element(browser, "#finding-2 .plane .viewport"), 60)) > 0
    assert "z = -100.0 mm" in get_text(browser, "#finding-2 .plane")
    for page in [None, "../index.html"]:
        browser.get(browser.execute_script("return new URL(arguments[0] ?? '', location).href", page))
        assert browser.execute_script("return document.documentElement.scrollWidth") == 768
        assert REVIEW_REASON in get_text(browser, "main")
