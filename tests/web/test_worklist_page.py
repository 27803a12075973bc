"""The worklist, uploads and sign-in, in a browser."""

import dataclasses
import datetime
import shutil
import socket
import subprocess
import threading

import pytest

from keras_nodules import report
from keras_nodules.store import ScanMetadata, open_store
from tests.report.browsing import (
    ENTER,
    TAB,
    create_actions,
    enter_reader_name,
    find_element,
    get_text,
    has_unload_warning,
    wait_until,
)
from tests.web.conftest import PASSWORD, save_reading

pytestmark = pytest.mark.slow

NGINX_CONFIG = """
daemon off; master_process off; pid nginx.pid; error_log stderr;
events {{}}
http {{
    access_log access.log;
    client_body_temp_path body; proxy_temp_path proxy;
    fastcgi_temp_path fcgi; uwsgi_temp_path uwsgi; scgi_temp_path scgi;
    server {{
        listen 127.0.0.1:{proxy_port} ssl;
        ssl_certificate {certificate};
        ssl_certificate_key {key};
        client_max_body_size 4g;
        location / {{ proxy_pass http://127.0.0.1:{port}; proxy_read_timeout 10m; }}
    }}
}}
"""


def list_labels(driver):
    """Returns the label of each visible row."""
    script = "return [...document.querySelectorAll('#scans tbody th')].filter((cell) => cell.checkVisibility())"
    return driver.execute_script(f"{script}.map((cell) => cell.innerText.split('\\n')[0].trim())")


def move_pointer_to(driver, selector):
    create_actions(driver).move_to_element(find_element(driver, selector)).perform()


def is_listening(port):
    with socket.socket() as connection:
        return connection.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture
def start_https(request, start_server, accounts_path, tls_files, find_free_ports, tmp_path):
    """A function that serves with accounts, behind nginx if `has_proxy` and else with TLS, and returns the URL."""

    def start(has_proxy):
        if not has_proxy:
            return start_server(accounts=accounts_path, **tls_files)
        if not (nginx_path := shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin")):
            pytest.skip("needs nginx on PATH (Debian: nginx)")
        port, proxy_port = find_free_ports(2)
        (tmp_path / "nginx.conf").write_text(NGINX_CONFIG.format(port=port, proxy_port=proxy_port, **tls_files))
        process = subprocess.Popen([nginx_path, "-p", tmp_path, "-c", "nginx.conf", "-e", "stderr"])
        request.addfinalizer(process.wait)
        request.addfinalizer(process.terminate)
        wait_until(lambda: is_listening(proxy_port))
        return start_server(port=port, accounts=accounts_path, proxy=f"https://127.0.0.1:{proxy_port}")

    return start


@pytest.mark.parametrize("has_proxy", [False, True])
def test_link_survives_sign_in_and_sign_out_clears_other_tabs(has_proxy, browser, start_https, scan_path, service):
    base_url, scan_tab = start_https(has_proxy), browser.current_window_handle
    browser.execute_cdp_cmd("Security.setIgnoreCertificateErrors", {"ignore": True})  # The test's self-signed one.
    browser.get(f"{base_url}{scan_path}#finding-2")
    find_element(browser, "[name=name]").send_keys(f"ann{TAB}wrong{ENTER}")
    wait_until(lambda: get_text(browser, ".alert"))
    find_element(browser, "[name=name]").send_keys(f"ann{TAB}{PASSWORD}{ENTER}")
    wait_until(lambda: "Ann" in get_text(browser, "#reader-name"))
    assert browser.current_url == f"{base_url}{scan_path}#finding-2"
    browser.execute_script("document.querySelector('#finding-2 [value=accepted]').click()")
    wait_until(lambda: service.store.list_readings("1.2.3") and not has_unload_warning(browser))
    browser.switch_to.new_window("tab")
    browser.execute_cdp_cmd("Security.setIgnoreCertificateErrors", {"ignore": True})
    browser.get(base_url)
    assert get_text(browser, ".readers") == "Begun"
    (upload_path := service.output.with_name("scan.nii")).write_bytes(bytes(2**21))
    find_element(browser, "[name=files]").send_keys(str(upload_path))
    wait_until(lambda: get_text(browser, "#uploads output") == "1 file stored.")
    find_element(browser, "header button").click()
    wait_until(lambda: "Password" in get_text(browser, "main"))
    browser.close()
    browser.switch_to.window(scan_tab)
    wait_until(lambda: "Password" in get_text(browser, "main"))
    assert not service.store.query("SELECT * FROM sessions")


def test_rows_do_not_move_under_the_pointer(browser, start_server, open_page, service, findings, token):
    service.store.save_result(dataclasses.replace(findings, scan_id="normal", candidates=()))
    open_page(browser, start_server())
    assert token not in browser.current_url
    wait_until(lambda: get_text(browser, "[name=range]"))
    move_pointer_to(browser, "#scans tbody a")
    service.store.save_result(dataclasses.replace(findings, scan_id="urgent", review=("a long reason " * 20,)))
    wait_until(find_element(browser, "#update-list").is_displayed)
    assert list_labels(browser) == ["normal"]
    find_element(browser, "#update-list").click()
    wait_until(lambda: list_labels(browser) == ["urgent", "normal"])
    assert browser.execute_script("return document.querySelector('.reason details').offsetHeight") < 30
    start_server.stop()
    wait_until(lambda: "out of date" in get_text(browser, "#message"))


def test_filters_select_the_next_scan_and_decisions_download(
    browser, start_server, open_page, service, findings, source
):
    today, paths = datetime.date.today().isoformat(), {}
    for scan_id, date in [("first", today), ("old", "2020-01-01"), ("finished", today), ("last", today)]:
        paths[scan_id] = service.add_result(dataclasses.replace(findings, scan_id=scan_id), source)
        service.store.save_metadata(scan_id, ScanMetadata(header_date=date))
    save_reading(service.store, dataclasses.replace(findings, scan_id="finished"), "Ann", ["accepted", "rejected"])
    open_page(browser, start_server())
    find_element(browser, "#download-decisions").click()
    assert get_text(browser, "#message") == "Type your name first."
    enter_reader_name(browser, "Ann")
    find_element(browser, "#download-decisions").click()
    path = browser.downloads / "decisions.csv"
    wait_until(lambda: path.exists() and "Ann,rejected" in path.read_text())
    find_element(browser, "[name=today]").click()
    wait_until(lambda: list_labels(browser) == ["first", "last", "finished"])
    find_element(browser, "#scans tbody a").click()
    for expected_id in ["last", "first"]:
        wait_until(lambda: get_text(browser, "[rel=next]"))
        find_element(browser, "[rel=next]").click()
        wait_until(lambda path=paths[expected_id]: browser.current_url.endswith(path))


def test_uploads_are_queued_and_directories_can_be_dropped(browser, start_server, open_page, service, tmp_path):
    def drop(path):
        data = {"items": [], "files": [str(path)], "dragOperationsMask": 1}
        for event_type in ["dragEnter", "dragOver", "drop"]:
            browser.execute_cdp_cmd("Input.dispatchDragEvent", {"type": event_type, "x": 500, "y": 600, "data": data})

    (series_directory := tmp_path / "study/series").mkdir(parents=True)
    (tmp_path / "empty").mkdir()
    expected_files = {f"{index}.dcm": bytes([index]) for index in range(120)}
    for name, content in expected_files.items():
        (series_directory / name).write_bytes(content)
    (tmp_path / "notes.txt").write_bytes(b"notes")
    add_files, can_respond = service.add_files, threading.Event()
    service.add_files = lambda files: can_respond.wait(60) and add_files(files)
    open_page(browser, start_server())
    assert "No scan has arrived" in get_text(browser, "main")
    find_element(browser, "[name=files]").send_keys(str(tmp_path / "notes.txt"))
    drop(tmp_path / "empty")
    drop(tmp_path / "study")
    wait_until(lambda: "120 files\nQueued." in get_text(browser, "#uploads"))
    assert has_unload_warning(browser)
    can_respond.set()
    wait_until(lambda: "120 files stored." in get_text(browser, "#uploads"))
    assert all(text in get_text(browser, "#uploads") for text in ["notes.txt: not DICOM", "has no files"])
    assert (service.uploads[0], dict(service.uploads[1:])) == (("notes.txt", b"notes"), expected_files)
    assert not has_unload_warning(browser)


@pytest.fixture(scope="module")
def large_store(tmp_path_factory, findings):
    """2,050 scans. Most have no result, since exporting a result's rows is slow."""
    store = open_store(tmp_path_factory.mktemp("results"))
    with store.transaction():
        for index in range(2050):
            scan_id, identifiers = f"1.2.{index:08}", {"patient_id": f"P{index}"}
            if index % 200:
                store.save_status(scan_id, "not run", identifiers=identifiers)
            else:
                store.save_result(dataclasses.replace(findings, scan_id=scan_id), identifiers=identifiers)
    report.export_tables(store)
    return store


@pytest.mark.parametrize("is_served", [False, True])
def test_thousands_of_rows_are_paged_searched_and_sorted(is_served, browser, start_server, service, large_store):
    def wait_for_rows(expected_range, **query):
        expected_ids = [row.id for row in large_store.list_worklist(**query)]
        script = "return [...document.querySelectorAll('#scans tbody tr:not(.off-page) th')].map((cell) => cell.title)"
        wait_until(lambda: [title.split("; ")[-1] for title in browser.execute_script(script)] == expected_ids)
        wait_until(lambda: get_text(browser, "[name=range]") == expected_range)
        assert len(list_labels(browser)) == len(expected_ids)

    service.store = large_store
    if is_served:
        base_url = start_server()
        browser.get(f"{base_url}/?token={(large_store.directory / '.pacs/token').read_text().strip()}")
    else:
        browser.get((large_store.directory / "index.html").as_uri())
    wait_for_rows("1 to 100 of 2,050")
    find_element(browser, "[name=next]").click()
    wait_for_rows("101 to 200 of 2,050", offset=100)
    find_element(browser, "[name=search]").send_keys("0000204")
    wait_for_rows("1 to 11 of 11 matching the filters", search="0000204")
    assert "0000204" not in browser.current_url
    browser.refresh()
    wait_for_rows("1 to 11 of 11 matching the filters", search="0000204")
    find_element(browser, "[name=clear]").click()
    wait_for_rows("1 to 100 of 2,050")
    find_element(browser, "[name=sort][value=priority]").click()
    wait_for_rows("1 to 100 of 2,050", sort="-priority")
