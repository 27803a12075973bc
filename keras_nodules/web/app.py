"""Builds the Flask application, and runs it in background threads."""

import contextlib
import errno
import logging
import threading
import traceback
from collections.abc import Iterator

import flask
from werkzeug import exceptions

from keras_nodules import pacs
from keras_nodules.errors import InputError, UsageError
from keras_nodules.web import (
    authentication,
    credentials,
    download_routes,
    scan_routes,
    security,
    upload_routes,
    worklist_routes,
)
from keras_nodules.web.accounts import Accounts
from keras_nodules.web.config import ServerConfig
from keras_nodules.web.context import AppContext, get_context
from keras_nodules.web.wsgi_server import WsgiServer

_MAX_BODY_BYTES = 2**20  # An upload has its own limit.

_log = logging.getLogger(__name__)


@contextlib.contextmanager
def run_server(service: pacs.Service, config: ServerConfig) -> Iterator[str]:
    """Serves the reading room until the block ends.

    Args:
        service: An entered service.
        config: The address and the authentication.

    Yields:
        The URL of the worklist. Without accounts, it has the access token.

    Raises:
        InputError: The certificate cannot be used.
        OSError: The port cannot be bound.

    Example:
        >>> with pacs.Service(settings) as service, web.run_server(service, web.ServerConfig(port=0)) as url:
        ...     print(url)
    """
    context, query = AppContext(service, config), ""
    app = _create_app(context)
    if config.accounts:
        authentication.require_session(app, credentials.Sessions(service.store, Accounts(config.accounts)))
    else:
        authentication.require_token(app, token := credentials.load_access_token(service.store.directory))
        query = f"?token={token}"
    server = WsgiServer(app, config)
    server.prepare()
    thread = threading.Thread(target=server.serve, daemon=True)
    thread.start()
    host = f"[{config.host}]" if ":" in config.host else config.host
    try:
        yield config.proxy or f"http{'s' * bool(config.certificate)}://{host}:{server.bind_addr[1]}/{query}"
    finally:
        server.stop()
        thread.join()
        context.voxels.close()


def _create_app(context: AppContext) -> flask.Flask:
    app = flask.Flask(__name__, static_folder=None)
    app.config["MAX_CONTENT_LENGTH"] = _MAX_BODY_BYTES
    app.extensions["context"] = context
    security.install_request_validation(app)
    for module in (worklist_routes, scan_routes, upload_routes, download_routes):
        app.register_blueprint(module.routes)
    app.add_url_rule("/health", view_func=get_health)
    app.register_error_handler(Exception, _format_error)
    return app


def get_health() -> tuple[dict[str, str], int]:
    """Returns status 200 if the service can receive and process scans, and otherwise 503."""
    return ({"status": "ok"}, 200) if get_context().service.is_healthy else ({"status": "unavailable"}, 503)


def _format_error(error: Exception) -> flask.Response:
    """Returns one line of text. The full message is neither sent nor logged, since a path in it may name a patient."""
    match error:
        case exceptions.HTTPException():
            status, cause = error.code, error.description
        case UsageError():
            status, cause = 400, str(error)
        case InputError():
            status, cause = 422, error.cause
        case OSError():
            status, cause = 507 if error.errno == errno.ENOSPC else 500, f"the server's disk: {error.strerror}"
        case _:
            status, cause = 500, f"the server failed ({type(error).__name__})"
            _log.error("%s\n%s", cause, "".join(traceback.format_tb(error.__traceback__)))
    return flask.Response(cause, status, mimetype="text/plain")
