"""Selenium fixtures and helpers for the offline and served pages. The browsers can reach only loopback addresses."""

import base64
import contextlib
import io
import os
import shutil
import subprocess
import time

import numpy as np
import pytest
from PIL import Image

LEFT, UP, RIGHT, DOWN, PAGE_DOWN, TAB, ENTER, ESCAPE = "\ue012\ue013\ue014\ue015\ue00f\ue004\ue007\ue00c"
_CHROMIUM_FLAGS = """headless disable-gpu disable-quic disable-dev-shm-usage disable-background-networking disable-sync
    disable-component-update no-first-run no-proxy-server disable-smooth-scrolling""".split()  # noqa: SIM905
_FIREFOX_PREFERENCES = {
    "browser.download.folderList": 2,
    "browser.download.alwaysOpenPanel": False,
    "datareporting.policy.dataSubmissionEnabled": False,
    "general.smoothScroll": False,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "network.dns.disabled": True,
    "network.proxy.type": 0,
    "network.trr.mode": 5,
    "security.fileuri.strict_origin_policy": True,  # The browser's default, which geckodriver disables.
    "toolkit.telemetry.enabled": False,
}


def find_all(parent, selector):
    return parent.find_elements("css selector", selector)


def find_element(parent, selector):
    return parent.find_element("css selector", selector)


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return value


def get_text(driver, selector):
    """Returns the element's text, or "" if it is absent. Safe during rendering and navigation."""
    return driver.execute_script("return document.querySelector(arguments[0])?.innerText", selector) or ""


def create_actions(driver):
    from selenium.webdriver import ActionChains

    return ActionChains(driver, duration=0)


def press_keys(driver, keys):
    create_actions(driver).send_keys(keys).perform()


def scroll_to(element):
    """Scrolls `element` clear of the sticky toolbar, and waits for a frame, since hit testing uses the last one."""
    # The whole scan is sticky. Scrolling to it would select another finding, and so change its slice.
    script = "arguments[0].closest('#volume') || arguments[0].scrollIntoView({block: 'center'})"
    element.parent.execute_script(script, element)
    wait_for_frame(element.parent)


def click(element, x=0.5, y=0.5):
    """Clicks `element` at the fractions `x` and `y` of its width and height."""
    scroll_to(element)
    offset = round((x - 0.5) * element.rect["width"]), round((y - 0.5) * element.rect["height"])
    create_actions(element.parent).move_to_element_with_offset(element, *offset).click().perform()


def drag(element, start, end):
    """Drags the mouse between two points, given as fractions of the width and height of `element`."""
    scroll_to(element)
    size = element.rect["width"], element.rect["height"]
    first, last = np.rint((np.array([start, end]) - 0.5) * size).astype(int).tolist()
    actions = create_actions(element.parent).move_to_element_with_offset(element, *first).click_and_hold()
    actions.move_to_element_with_offset(element, *last).release().perform()


def press_undo(driver):
    control_key = "\ue009"
    create_actions(driver).key_down(control_key).send_keys("z").key_up(control_key).perform()


def wait_for_frame(driver):
    driver.execute_async_script("requestAnimationFrame(() => requestAnimationFrame(arguments[0]))")


def enter_reader_name(driver, reader):
    find_element(driver, "[name=reader]").clear()
    find_element(driver, "[name=reader]").send_keys(reader + TAB)


def has_unload_warning(driver):
    return driver.execute_script("return !dispatchEvent(new Event('beforeunload', {cancelable: true}))")


def decode_data_uri(uri):
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(uri.partition(",")[2]))).convert("RGB"))


def read_pixels(canvas):
    return decode_data_uri(canvas.parent.execute_script("return arguments[0].toDataURL()", canvas)).astype(int)


def print_to_text(driver):
    """Prints the document to PDF, and returns the text of each page."""
    if not shutil.which("pdftotext"):
        pytest.skip("needs pdftotext on PATH (Debian: poppler-utils)")
    pdf = base64.b64decode(driver.print_page())
    output = subprocess.run(["pdftotext", "-raw", "-", "-"], input=pdf, capture_output=True, check=True).stdout.decode()
    return [" ".join(page.split()) for page in output.split("\f")]


@contextlib.contextmanager
def start_browser(browser_name, downloads):
    webdriver = pytest.importorskip("selenium.webdriver", reason="needs selenium, from the test extra")
    os.environ.update(SE_OFFLINE="true", SE_AVOID_STATS="true")
    if browser_name == "chromium":
        binary_path, driver = shutil.which("chromium"), shutil.which("chromedriver")
        if not (binary_path and driver):
            pytest.skip("needs chromium and chromedriver on PATH (Debian: chromium, chromium-driver)")
        options, driver_class, service = webdriver.ChromeOptions(), webdriver.Chrome, webdriver.ChromeService(driver)
        options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
        options.add_experimental_option("prefs", {"download.default_directory": str(downloads)})
        flags = [*_CHROMIUM_FLAGS, "host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        for flag in flags + ["no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0):
            options.add_argument(f"--{flag}")
    else:
        binary_path, driver = shutil.which("firefox-esr") or shutil.which("firefox"), shutil.which("geckodriver")
        if not (binary_path and driver):
            pytest.skip("needs Firefox and geckodriver on PATH (Debian: firefox-esr; conda-forge: geckodriver)")
        options, driver_class, service = webdriver.FirefoxOptions(), webdriver.Firefox, webdriver.FirefoxService(driver)
        options.add_argument("-headless")
        for preference in (_FIREFOX_PREFERENCES | {"browser.download.dir": str(downloads)}).items():
            options.set_preference(*preference)
    options.binary_location = binary_path
    with driver_class(options, service) as session:
        session.set_window_size(1400, 1100)
        session.downloads = downloads
        yield session


@pytest.fixture(scope="module")
def chromium(tmp_path_factory):
    with start_browser("chromium", tmp_path_factory.mktemp("downloads")) as session:
        yield session


@pytest.fixture(scope="module")
def firefox(tmp_path_factory):
    with start_browser("firefox", tmp_path_factory.mktemp("downloads")) as session:
        yield session


@contextlib.contextmanager
def _reset_after_test(session):
    yield session
    session.execute_script("localStorage.clear()")
    session.get("about:blank")
    if session.name == "chrome":
        # The log has script errors and Content Security Policy violations.
        messages = [entry["message"] for entry in session.get_log("browser") if entry["source"] != "network"]
        assert not [message for message in messages if "beforeunload" not in message], messages


@pytest.fixture
def browser(request):
    """Chromium, unless the test also requests `each_browser`."""
    browser_name = request.getfixturevalue("each_browser") if "each_browser" in request.fixturenames else "chromium"
    with _reset_after_test(request.getfixturevalue(browser_name)) as session:
        yield session


@pytest.fixture(params=["chromium", "firefox"])
def each_browser(request):
    return request.param
