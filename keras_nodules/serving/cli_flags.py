"""The flags of the commands that can run inference on a server."""

import re

from absl import flags

from keras_nodules.errors import UsageError
from keras_nodules.serving.client import DEFAULT_TIMEOUT_S, Server


def define_flags(values: flags.FlagValues) -> None:
    """Defines `--server` and the flags that configure it in `values`."""
    flags.DEFINE_string("server", None, "HOST:PORT of a TF Serving's gRPC API, to run inference there.", values)
    flags.DEFINE_float("server_timeout", DEFAULT_TIMEOUT_S, "The timeout of a request in seconds.", flag_values=values)
    flags.DEFINE_bool("server_tls", False, "Use TLS, and trust the public certificate authorities.", values)
    flags.DEFINE_string("server_ca", None, "Use TLS, and trust the certificates in this PEM file.", values)
    flags.DEFINE_list("server_names", [], "ARCHITECTURE=NAME for each model that was exported with --name.", values)


def from_flags(values: flags.FlagValues) -> Server | None:
    """Creates the client that the flags describe, without connecting or importing TensorFlow.

    Args:
        values: The parsed flags of `define_flags`.

    Returns:
        The client, or None without `--server`.

    Raises:
        UsageError: A flag is invalid, or is given without `--server`.
    """
    if values.server is not None:
        tls = values.server_tls if values.server_ca is None else values.server_ca
        if not all(re.fullmatch(r"[^=]+=[^=]+", pair) for pair in values.server_names):
            raise UsageError(
                f"--server_names must be ARCHITECTURE=NAME pairs; received {','.join(values.server_names)}"
            )
        names = dict(pair.split("=") for pair in values.server_names)
        return Server(values.server, timeout=values.server_timeout, tls=tls, names=names)
    for name in ("server_timeout", "server_tls", "server_ca", "server_names"):
        if values[name].present:
            raise UsageError(f"--{name} needs --server=HOST:PORT")
    return None
