"""Authenticates every request: by a reader's session or, without accounts, by the access token."""

import hmac
import re
import urllib.parse
from typing import Any

import flask
from flask import request
from werkzeug import Response

from keras_nodules.web import credentials
from keras_nodules.web.accounts import MAX_ATTEMPTS_PER_MINUTE
from keras_nodules.web.context import get_context, render_template

_PUBLIC_ENDPOINTS = ("sign_in", "sign_out", "get_health")
_TOKEN_COOKIE_LIFETIME_S = 30 * 86400
_LOCAL_URL_PATTERN = re.compile(r"/(?!/)[\w/.?=&%+~-]*", re.ASCII)  # A second slash would start a host name.


def require_session(app: flask.Flask, sessions: credentials.Sessions) -> None:
    """Makes `app` serve only the readers who have one of the `sessions`, and adds /sign-in and /sign-out."""

    @app.before_request
    def authenticate_request() -> Response | None:
        flask.g.account_name = sessions.find_reader(_get_cookie())
        if flask.g.account_name or request.endpoint in _PUBLIC_ENDPOINTS:
            return None
        return _reject_request("you are signed out; sign in again in another tab")

    @app.post("/sign-in")
    def sign_in() -> Response:
        if not (session_id := sessions.sign_in(request.form["name"], request.form["password"])):
            problem = f"The name or the password is wrong. After {MAX_ATTEMPTS_PER_MINUTE} failures, wait a minute."
            return _render_sign_in_page(request.form.get("next", "/"), problem)
        sessions.sign_out(_get_cookie())
        return _redirect_with_cookie(request.form.get("next", "/"), session_id)

    @app.post("/sign-out")
    def sign_out() -> Response:
        sessions.sign_out(_get_cookie())
        response = flask.redirect("/#signed-out", 303)  # The fragment makes the sign-in page clear the other tabs.
        response.delete_cookie(**_get_cookie_options())
        return response


def require_token(app: flask.Flask, token: str) -> None:
    """Makes `app` serve only the clients that send `token`: as a query parameter, a bearer token or a cookie."""

    def matches_token(text: str | None) -> bool:
        return hmac.compare_digest((text or "").strip().encode(errors="replace"), token.encode())

    @app.before_request
    def authenticate_request() -> Response | None:
        query_token = request.args.get("token")
        bearer_token = request.authorization.token if request.authorization else None
        if matches_token(query_token) and "text/html" in request.headers.get("Accept", ""):
            # A browser must not keep the token in its address bar, from where links are copied.
            return _redirect_with_cookie(_get_requested_url(), token, _TOKEN_COOKIE_LIFETIME_S)
        if any(map(matches_token, [query_token, bearer_token, _get_cookie()])) or request.endpoint in _PUBLIC_ENDPOINTS:
            return None
        return _reject_request("the access token is missing or wrong; open the address that `serve` printed")

    @app.post("/sign-in")
    def sign_in() -> Response:
        if not matches_token(request.form["token"].rpartition("token=")[2]):  # The whole address may be pasted.
            return _render_sign_in_page(request.form.get("next", "/"), "The token is wrong.")
        return _redirect_with_cookie(request.form.get("next", "/"), token, _TOKEN_COOKIE_LIFETIME_S)


def _reject_request(message: str) -> Response:
    """Returns the sign-in page for a navigation, and `message` for a script."""
    if request.method != "GET" or "X-Reader" in request.headers:
        flask.abort(401, message)
    return _render_sign_in_page(_get_requested_url())


def _render_sign_in_page(next_url: str, problem: str = "") -> Response:
    has_accounts = bool(get_context().config.accounts)
    page = render_template("sign_in.html", next_url=next_url, problem=problem, has_accounts=has_accounts)
    return flask.Response(page, 401)


def _get_requested_url() -> str:
    """Returns the request's path and query, without the token."""
    query = urllib.parse.urlencode([item for item in request.args.items(multi=True) if item[0] != "token"])
    return f"{urllib.parse.quote(request.path)}?{query}".removesuffix("?")


def _redirect_with_cookie(url: str, value: str, lifetime_s: int | None = None) -> Response:
    response = flask.redirect(url if _LOCAL_URL_PATTERN.fullmatch(url) else "/", 303)
    response.set_cookie(value=value, max_age=lifetime_s, **_get_cookie_options())
    return response


def _get_cookie() -> str:
    return request.cookies.get(_get_cookie_options()["key"], "")


def _get_cookie_options() -> dict[str, Any]:
    """The name has the port, because browsers share cookies between the servers of one host."""
    name = f"keras_nodules_{request.environ['SERVER_PORT']}"
    return {"key": name, "httponly": True, "samesite": "Lax", "secure": get_context().config.is_encrypted}
