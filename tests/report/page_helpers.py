"""Constants and element queries that the tests of the offline pages share."""

import numpy as np

from tests.report.browsing import ENTER, find_all, find_element, scroll_to

MARKUP = '</script><img id="injected" src=x>&amp; {{ 1 }}'
REVIEW_REASON = "most of the left lung is not aerated, and was not processed"


def list_decisions(browser):
    return [cell.text for cell in find_all(browser, "#summary .decision-text")]


def get_marker_centre(figure):
    return np.array([float(find_element(figure, "circle").get_dom_attribute(name)) for name in ("cx", "cy")])


def select_option(parent, selector, value):
    find_element(parent, f"{selector} option[value='{value}']").click()


def enter_size(browser, card_selector, size_mm):
    scroll_to(field := find_element(browser, f"{card_selector} [name=long_mm]"))
    browser.execute_script("arguments[0].focus(); arguments[0].select()", field)
    field.send_keys(f"{size_mm}{ENTER}")
