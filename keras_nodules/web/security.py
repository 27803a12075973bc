"""Rejects requests from other websites, and identifies the reader of a request."""

import urllib.parse

import flask
from flask import request

from keras_nodules.web.accounts import validate_reader_name
from keras_nodules.web.config import is_loopback
from keras_nodules.web.context import get_account_name, get_context

_SECURITY_HEADERS = {
    "Cache-Control": "no-store",
    # The policy in base.html restricts everything else.
    "Content-Security-Policy": "frame-ancestors 'none'; form-action 'self'; base-uri 'none'",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


def install_request_validation(app: flask.Flask) -> None:
    """Makes `app` check the host and the origin of every request, and add security headers to every response."""
    app.before_request(_validate_host)
    app.before_request(_validate_origin)
    app.after_request(_add_security_headers)


def get_reader_name() -> str:
    """Returns the reader's name for the current request: the one that it sends, or else the account's.

    A script sends the header `X-Reader`, and a link the query parameter `reader`.

    Raises:
        UsageError: There is no valid name.
        Forbidden: The name is not the account's name, because another reader has signed in from another tab.
    """
    account_name = get_account_name()
    name = validate_reader_name(_get_sent_name() or account_name or "")
    if account_name not in (None, name):
        flask.abort(403, "another reader has signed in on this browser")
    return name


def find_reader_name() -> str:
    """Returns `get_reader_name()`, or "" if the request names no reader."""
    return get_reader_name() if _get_sent_name() or get_account_name() else ""


def _get_sent_name() -> str:
    return urllib.parse.unquote(request.headers.get("X-Reader", "")) or request.args.get("reader", "")


def _validate_host() -> None:
    """Without accounts, rejects DNS rebinding and any proxy, which could expose the server without encryption."""
    if get_context().config.accounts:
        return
    if not is_loopback(urllib.parse.urlsplit(f"//{request.host}").hostname or ""):
        flask.abort(403, "without --accounts, the host name must be localhost or a loopback address")
    if any(name in request.headers for name in ("Forwarded", "X-Forwarded-For")):
        flask.abort(403, "a proxy requires --proxy and --accounts")


def _validate_origin() -> None:
    """Rejects every cross-origin request but a followed link. A page cannot forge these headers."""
    proxy = get_context().config.proxy
    expected_origin = proxy.lower().rstrip("/").removesuffix(":443") if proxy else request.host_url.rstrip("/")
    is_link = request.method == "GET" and request.headers.get("Sec-Fetch-Dest") == "document"
    is_cross_origin = request.headers.get("Sec-Fetch-Site", "none") not in ("same-origin", "none")
    if (is_cross_origin and not is_link) or request.headers.get("Origin", expected_origin) != expected_origin:
        flask.abort(403, f"cross-origin requests are rejected; the reading room's origin is {expected_origin}")


def _add_security_headers(response: flask.Response) -> flask.Response:
    response.headers.update(_SECURITY_HEADERS)
    return response
