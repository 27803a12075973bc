"""Cheroot, configured so that one client can neither block the others nor exhaust the memory."""

import contextlib
import logging
import socket
import ssl
from typing import Any

import flask
from cheroot import server, wsgi
from cheroot.ssl.builtin import BuiltinSSLAdapter

from keras_nodules.errors import InputError
from keras_nodules.web.config import ServerConfig

_THREAD_COUNT = 24
_NETWORK_TIMEOUT_S = 30

_log = logging.getLogger(__name__)


class _DeferredHandshakeAdapter(BuiltinSSLAdapter):
    """Cheroot runs the TLS handshake in its one accepting thread, where an idle client would block all others."""

    def wrap(self, sock: socket.socket) -> tuple[ssl.SSLSocket, dict[str, Any]]:
        return self.context.wrap_socket(sock, server_side=True, do_handshake_on_connect=False), {"HTTPS": "on"}


class _Connection(server.HTTPConnection):
    """Runs the deferred TLS handshake in a worker thread."""

    def communicate(self) -> bool:
        try:
            if isinstance(self.socket, ssl.SSLSocket) and self.socket.version() is None:
                self.socket.do_handshake()
        except OSError:
            return False
        return super().communicate()

    def close(self) -> None:
        """Also closes the writer, whose finalizer would otherwise log an error if the client left mid-response."""
        super().close()
        with contextlib.suppress(OSError):
            self.wfile.close()


class _Gateway(wsgi.Gateway_10):
    """Closes a connection with an unread body. To reuse it, Cheroot would read a rejected upload into memory."""

    def write(self, chunk: bytes) -> None:
        if getattr(self.req.rfile, "remaining", 1):
            self.req.close_connection = True
        super().write(chunk)


class WsgiServer(wsgi.Server):
    """A threaded HTTP or HTTPS server.

    Args:
        app: The application to serve.
        config: The address and the TLS files.

    Raises:
        InputError: `config.certificate` or `config.key` cannot be used.
    """

    ConnectionClass = _Connection
    max_request_header_size = 2**16

    def __init__(self, app: flask.Flask, config: ServerConfig) -> None:
        address = config.host, config.port
        super().__init__(address, app, _THREAD_COUNT, request_queue_size=128, timeout=_NETWORK_TIMEOUT_S)
        self.gateway = _Gateway
        if config.certificate and config.key:
            try:
                self.ssl_adapter = _DeferredHandshakeAdapter(config.certificate, config.key)
            except OSError as error:
                raise InputError(config.certificate, f"cannot be used with --key for TLS: {error}") from None

    def error_log(self, msg: str = "", level: int = logging.INFO, traceback: bool = False) -> None:
        """Logs Cheroot's message `msg`. Below the error level, it is logged for debugging only."""
        _log.log(level if level >= logging.ERROR else logging.DEBUG, "%s", msg)
