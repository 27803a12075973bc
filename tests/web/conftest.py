import contextlib
import dataclasses
import shutil
import subprocess
import urllib.parse

import numpy as np
import pytest
import requests

from keras_nodules import assessment, cad, ct, pacs, report, web
from keras_nodules.store import get_scan_key, open_store
from keras_nodules.web import context, credentials
from tests.report.browsing import browser, chromium, each_browser, firefox  # noqa: F401
from tests.report.conftest import bead, findings, image, scan  # noqa: F401

PASSWORD = "twelve characters or more"


class StubService:
    """A `pacs.Service` whose results and queue the test sets, so that no model is loaded."""

    is_healthy = True

    def __init__(self, output):
        self.output, self.store = output, open_store(output)
        self.queue_entries, self.uploads, self.outbox_status, self.problem = [], [], pacs.OutboxStatus(), ""

    def add_result(self, result, source):
        """Stores `result` for the scan in `source`, and returns the path of its page."""
        report.write(result, dataclasses.replace(ct.read(source), id=""), self.output)
        return f"/scans/{get_scan_key(result.scan_id)}"

    def add_files(self, files):
        """Reads the streams in reverse order, and rejects every .txt file."""
        contents = [(name, stream.read()) for name, stream in list(files)[::-1]][::-1]
        self.uploads += contents
        rejected = [(name, "not DICOM") for name, _ in contents if name.endswith(".txt")]
        return pacs.Receipt(len(contents) - len(rejected), 0, rejected)

    def measure(self, scan_id, points_mm):
        position_mm = tuple(np.mean(points_mm, axis=0).round().tolist())
        return cad.Finding(position_mm, 6.0, 1.0, type="solid", long_mm=6.5, short_mm=5.5)

    def list_queue(self):
        return [entry for entry in self.queue_entries if entry.state in context.QUEUE_STATES]

    def list_skipped(self):
        return [entry for entry in self.queue_entries if entry.state == "skipped"]

    def get_queue_entry(self, scan_id):
        return next((entry for entry in self.queue_entries if entry.id == scan_id), None)

    def get_outbox_status(self):
        return self.outbox_status

    def get_problem(self):
        return self.problem


class Client(requests.Session):
    """An HTTP client whose URLs are relative to `base_url`."""

    def __init__(self, base_url, reader, token):
        super().__init__()
        self.base_url, self.trust_env = base_url, False
        self.headers["X-Reader"] = reader and urllib.parse.quote(reader)
        self.headers["Authorization"] = token and f"Bearer {token}"

    def request(self, method, url, **options):
        return super().request(method, self.base_url + url, **options)


@pytest.fixture
def service(tmp_path):
    return StubService(tmp_path / "room")


@pytest.fixture
def token(service):
    return credentials.load_access_token(service.output)


@pytest.fixture
def accounts_path(tmp_path):
    web.Accounts(tmp_path / "accounts.json").set_password("Ann", PASSWORD)
    return str(tmp_path / "accounts.json")


@pytest.fixture
def source(dicom, image, tmp_path):  # noqa: F811
    slices = dicom.build_slices(image)
    for index, dataset in enumerate(slices):
        dataset.InstanceNumber = len(slices) - index
    dicom.write_series(tmp_path / "Doe^Jane", slices)
    return ct.find(tmp_path / "Doe^Jane")[0][0]


@pytest.fixture
def scan_path(service, findings, source):  # noqa: F811
    return service.add_result(findings, source)


@pytest.fixture
def start_server(service):
    """A function that starts a server, and returns its URL without a path. `start_server.stop()` stops it."""
    with contextlib.ExitStack() as stack:

        def start(**config):
            url = stack.enter_context(web.run_server(service, web.ServerConfig(**{"port": 0} | config)))
            return url.partition("?")[0].rstrip("/")

        start.stop = stack.close
        yield start


@pytest.fixture
def create_client(token):
    """A function that returns a `Client`. By default it sends the access token."""
    with contextlib.ExitStack() as stack:
        yield lambda base_url, reader=None, token=token: stack.enter_context(Client(base_url, reader, token))


@pytest.fixture
def open_page(token):
    """A function that opens a page with the access token."""
    return lambda driver, base_url, path="/": driver.get(f"{base_url}{path}?token={token}")


@pytest.fixture(scope="session")
def tls_files(tmp_path_factory):
    """The paths of a self-signed `certificate` for 127.0.0.1 and of its `key`."""
    if not shutil.which("openssl"):
        pytest.skip("needs openssl on PATH")
    paths = {name: str(tmp_path_factory.mktemp("tls") / f"{name}.pem") for name in ("certificate", "key")}
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -subj /CN=room"
    options = ["-addext", "subjectAltName=IP:127.0.0.1", "-out", paths["certificate"], "-keyout", paths["key"]]
    subprocess.run([*command.split(), *options], check=True)
    return paths


def save_reading(store, result, reader, decisions, *, finished=True):
    """Stores a reading with one of `decisions` for each finding of `result`."""
    annotations = tuple(
        assessment.Annotation(finding.position_mm, finding.diameter_mm, decision)
        for finding, decision in zip(result, decisions, strict=True)
    )
    findings_hash = assessment.hash_findings(result)
    store.save_reading(assessment.Reading(result.scan_id, reader, annotations, False, finished, findings_hash))
