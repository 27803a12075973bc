"""Accounts, sessions and the access token, through HTTP."""

import io
import json
import socket
import types

import pytest
from absl import flags

from keras_nodules import web
from keras_nodules.errors import InputError, UsageError
from keras_nodules.web import accounts, credentials
from tests.web.conftest import PASSWORD

SIGN_IN_FORM = {"name": "Ann", "password": PASSWORD}
PRIVATE_PATHS = ["/", "/findings.csv", "/decisions.csv", "/scans/0123", "/scans/0123/slices/0/of/50"]
# What `serve --add_reader=Ann` of release 0.3.0 wrote for PASSWORD.
RELEASED_HASH = (
    "scrypt:32768:8:1$QBt84wmCN8M4KQxR$b082e4a281a135acc7f23b4f5992df627dbc5ed286e63be7"
    "4c51f7470a65b037e695ca93959d77b3b5bcbdfb02e5d297f0f4a4b9ab88af4662a91ef33a47b240"
)
RELEASED_ACCOUNTS = {
    "format_version": 1,
    "secret": "0" * 64,
    "readers": {"ann": {"name": "Ann", "hash": RELEASED_HASH}},
}


def test_every_request_needs_the_token(start_server, create_client, service, token):
    base_url = start_server()
    for wrong_token in [None, token[:-1], "é"]:
        client = create_client(base_url, token=wrong_token)
        assert {client.get(path, params={"token": wrong_token}).status_code for path in PRIVATE_PATHS} == {401}
        assert client.post("/upload", files={"files": b"x"}).status_code == 401
    assert not service.uploads
    assert create_client(base_url).get("/").ok
    assert client.get(f"/?token={token}").ok


def test_token_is_private_and_outlasts_a_restart(service):
    def read_printed_token():
        with web.run_server(service, web.ServerConfig(port=0)) as url:
            return url.partition("/?token=")[2]

    path, first_token = service.output / ".pacs/token", read_printed_token()
    assert (read_printed_token(), len(first_token)) == (path.read_text().strip(), 48)
    assert path.read_text().strip() == first_token
    assert path.stat().st_mode & 0o77 == 0
    path.write_text("\n")
    assert read_printed_token() not in ("", first_token)


def test_browser_exchanges_the_token_for_a_cookie(start_server, create_client, token):
    base_url = start_server()
    client = create_client(base_url, token=None)
    response = client.get(f"/index.html?token={token}", headers={"Accept": "text/html"})
    assert (response.status_code, response.url) == (200, f"{base_url}/index.html")
    client.cookies.clear()
    assert client.post("/sign-in", data={"token": "wrong"}).status_code == 401
    assert client.post("/sign-in", data={"token": f" {base_url}/?token={token} "}).ok


def test_sign_in_over_tls(start_server, create_client, accounts_path, tls_files, token):
    client = create_client(start_server(accounts=accounts_path, **tls_files), "Ann")
    client.verify = tls_files["certificate"]
    with socket.create_connection(("127.0.0.1", int(client.base_url.rpartition(":")[2]))) as idle_connection:
        assert client.get(f"/?token={token}", timeout=20).status_code == 401
        idle_connection.sendall(b"GET / HTTP/1.1\r\n\r\n")
    assert {client.get(path).status_code for path in PRIVATE_PATHS} == {client.post("/upload").status_code} == {401}
    assert client.post("/sign-in", data=SIGN_IN_FORM | {"password": "wrong"}).status_code == 401
    (redirect,) = client.post("/sign-in", data=SIGN_IN_FORM | {"name": " ann"}).history
    assert {"Secure", "HttpOnly", "SameSite=Lax"} <= set(redirect.headers["Set-Cookie"].split("; "))
    assert client.get("/", headers={"Origin": client.base_url}).ok
    web.Accounts(accounts_path).set_password("Ann", PASSWORD[::-1])
    assert client.get("/").status_code == 401


def test_session_outlasts_a_restart_until_sign_out_or_expiry(
    start_server, create_client, accounts_path, service, find_free_ports, monkeypatch
):
    config = {"accounts": accounts_path, "port": find_free_ports(1)[0]}
    base_url = start_server(**config)
    client, other_device, cookie_copy = (create_client(base_url) for _ in range(3))
    assert client.post("/sign-in", data=SIGN_IN_FORM).ok and other_device.post("/sign-in", data=SIGN_IN_FORM).ok
    cookie_copy.cookies.update(client.cookies)
    assert client.cookies.values()[0].encode() not in service.store.path.read_bytes()
    start_server.stop()
    start_server(**config)
    assert cookie_copy.get("/").ok
    client.post("/sign-out")
    assert (len(client.cookies), cookie_copy.get("/").status_code, other_device.get("/").status_code) == (0, 401, 200)
    expiry_time = credentials.time.time() + credentials.SESSION_LIFETIME_S
    monkeypatch.setattr(credentials, "time", types.SimpleNamespace(time=lambda: expiry_time))
    assert other_device.get("/").status_code == 401


def test_sign_in_redirects_only_within_the_server(start_server, create_client, token):
    client = create_client(start_server(), token=None)
    assert 'name="next" value="/scans/0123/comparison"' in client.get("/scans/0123/comparison?token=old").text
    next_urls = ["/scans/0123", "//other.example", "/\\other.example", "https://other.example", "/\t/other.example"]
    responses = [
        client.post("/sign-in", data={"token": token, "next": url}, allow_redirects=False) for url in next_urls
    ]
    assert [response.headers["Location"] for response in responses] == ["/scans/0123", "/", "/", "/", "/"]


def test_only_the_proxy_origin_can_post(start_server, create_client, accounts_path, find_free_ports):
    (port,) = find_free_ports(1)
    assert (
        start_server(port=port, accounts=accounts_path, proxy="https://reading.example/") == "https://reading.example"
    )
    client = create_client(f"http://127.0.0.1:{port}")
    for origin, expected_status in [("https://reading.example", 303), ("http://reading.example", 403)]:
        response = client.post("/sign-in", headers={"Origin": origin}, data=SIGN_IN_FORM, allow_redirects=False)
        assert response.status_code == expected_status


def test_accounts_of_release_0_3_0_open(start_server, create_client, tmp_path):
    (path := tmp_path / "readers.json").write_text(json.dumps(RELEASED_ACCOUNTS))
    web.Accounts(path).set_password("Bob", PASSWORD[::-1])
    response = create_client(start_server(accounts=str(path))).post("/sign-in", data=SIGN_IN_FORM)
    assert '<meta name="account" content="Ann">' in response.text


def test_manage_accounts_hashes_rate_limits_and_removes(tmp_path, monkeypatch):
    def run_command(*arguments, password=PASSWORD):
        web.define_flags(flag_values := flags.FlagValues())
        flag_values(["serve", f"--accounts={path}", *arguments])
        monkeypatch.setattr("sys.stdin", io.StringIO(f"{password}\n"))
        return web.manage_accounts(flag_values)

    readers = web.Accounts(path := tmp_path / "accounts.json")
    assert (run_command(), run_command("--add_reader=Ann")) == (False, True)
    assert PASSWORD not in path.read_text()
    assert path.stat().st_mode & 0o77 == 0
    with pytest.raises(UsageError, match="at least 12"):
        run_command("--add_reader=Bob", password="short")
    monkeypatch.setattr(accounts, "MAX_ATTEMPTS_PER_MINUTE", 1)
    monkeypatch.setattr(accounts, "time", clock := types.SimpleNamespace(monotonic=lambda: 0))
    assert readers.verify_password("Ann", "wrong") is readers.verify_password("Ann", PASSWORD) is None
    clock.monotonic = lambda: 61
    assert readers.find_reader(fingerprint := readers.verify_password("Ann", PASSWORD)) == "Ann"
    run_command("--remove_reader=ANN")
    assert readers.find_reader(fingerprint) is None
    path.write_text("a letter")
    with pytest.raises(InputError, match="not a file of readers' accounts"):
        run_command("--add_reader=Ann")
