"""The server's configuration, request validation, health endpoint and uploads."""

import http.client

import numpy as np
import pytest

from keras_nodules import pacs, web
from keras_nodules.errors import UsageError


@pytest.mark.parametrize(
    "config",
    [
        {"host": "0.0.0.0"},
        {"host": ""},
        {"host": "reading.example", "accounts": "a"},
        {"host": "::", "certificate": "c", "key": "k"},
        {"proxy": "https://reading.example"},
        {"proxy": "http://reading.example", "accounts": "a"},
        {"certificate": "c"},
    ],
)
def test_config_requires_accounts_and_encryption_beyond_loopback(config):
    with pytest.raises(UsageError):
        web.ServerConfig(**config)


def test_server_rejects_cross_origin_requests(start_server, create_client, service):
    client = create_client(start_server())
    for headers in [
        {"Host": "rebound.example"},
        {"Host": "localhost.example"},
        {"Origin": "https://other.example"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "image"},
        {"Sec-Fetch-Site": "same-site", "Sec-Fetch-Dest": "iframe"},
        {"X-Forwarded-For": "192.0.2.1"},
    ]:
        assert client.get("/", headers=headers).status_code == 403, headers
        assert client.post("/upload", headers=headers, files={"files": b"x"}).status_code == 403, headers
    assert not service.uploads


def test_server_allows_links_but_not_frames(start_server, create_client):
    client, link_headers = create_client(start_server()), {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}
    response = client.get("/", headers=link_headers | {"Host": "localhost:8080"})
    assert response.ok
    assert "frame-ancestors 'none'" in response.headers["Content-Security-Policy"]
    assert client.post("/upload", headers=link_headers, files={"files": b"x"}).status_code == 403


def test_unexpected_error_is_reported_without_its_message(start_server, create_client, service, caplog):
    patient_name = "Doe_Jane"
    service.add_files = lambda _: {}[patient_name]
    response = create_client(start_server()).post("/upload", files={"files": b"x"})
    assert (response.status_code, response.text) == (500, "the server failed (KeyError)")
    assert "KeyError" in caplog.text
    assert "Doe" not in caplog.text


@pytest.mark.parametrize("has_accounts", [False, True])
def test_health_is_public_and_gives_no_cause(has_accounts, start_server, create_client, service, accounts_path):
    client = create_client(start_server(accounts=accounts_path if has_accounts else None), token=None)
    response = client.get("/health")
    assert (response.status_code, response.json()) == (200, {"status": "ok"})
    service.is_healthy = False
    response = client.get("/health")
    assert (response.status_code, response.json()) == (503, {"status": "unavailable"})


def test_upload_passes_whole_files_within_the_limits(start_server, create_client, service, monkeypatch):
    client, generator = create_client(start_server()), np.random.default_rng(0)
    files = [(name, generator.bytes(size)) for name, size in [("0.dcm", 9), ("1.dcm", 0), ("2.txt", 2**21)]]
    response = client.post("/upload", files=[("files", file) for file in files], data={"other": "field"})
    assert response.json() == {"stored_count": 2, "duplicate_count": 0, "rejected": [["2.txt", "not DICOM"]]}
    monkeypatch.setattr(pacs, "MAX_UPLOAD_FILES", 1)
    assert client.post("/upload", files=[("files", file) for file in files[:2]]).status_code == 413
    headers = {"Content-Type": "multipart/form-data; boundary=a"}
    assert client.post("/upload", data=b"--a\r\nContent-Dis", headers=headers).status_code == 400
    assert service.uploads == files


@pytest.mark.parametrize(("size", "headers", "status"), [(2**40, {}, 413), (2**31, {"Origin": "null"}, 403)])
def test_rejection_does_not_wait_for_the_body(size, headers, status, start_server, token):
    connection = http.client.HTTPConnection(start_server().removeprefix("http://"), timeout=60)
    connection.request("POST", f"/upload?token={token}", headers={"Content-Length": size} | headers)
    assert connection.getresponse().status == status
    connection.close()
