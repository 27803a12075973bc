"""The web server's configuration, and its command-line flags."""

import dataclasses
import getpass
import ipaddress
import re
import sys
from typing import Self

from absl import flags

from keras_nodules.errors import UsageError
from keras_nodules.web.accounts import Accounts

_STRING_FLAGS = {
    "accounts": "The readers' accounts file. With it, readers sign in by password instead of with the printed token.",
    "certificate": "A PEM file with the certificate chain, to serve over HTTPS. Requires --key.",
    "key": "A PEM file with the private key of --certificate.",
    "proxy": "The public URL of a reverse proxy that terminates TLS, as https://HOST[:PORT]. Requires --accounts.",
    "add_reader": "Add this reader to --accounts, or change the reader's password, and exit.",
    "remove_reader": "Remove this reader from --accounts, and exit.",
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class ServerConfig:
    """Where the server listens, and how it authenticates. A non-loopback `host` requires accounts and encryption.

    Attributes:
        host: The address to bind to.
        port: The port to bind to. 0 selects a free port.
        accounts: A file that `Accounts` wrote. Without it, clients authenticate with the access token.
        certificate: A PEM certificate chain, for TLS.
        key: The PEM private key of `certificate`.
        proxy: The public URL of a reverse proxy that terminates TLS.

    Raises:
        UsageError: The values are inconsistent, or would expose the results.
        InputError: `accounts` is missing or damaged.
    """

    host: str = "127.0.0.1"
    port: int = 8080
    accounts: str | None = None
    certificate: str | None = None
    key: str | None = None
    proxy: str | None = None

    def __post_init__(self) -> None:
        if bool(self.certificate) != bool(self.key):
            raise UsageError("--certificate and --key must be passed together")
        if self.proxy and not re.fullmatch(r"https://[\w.-]+(:\d+)?/?", self.proxy):
            raise UsageError(f"--proxy must be like https://reading.example.org, with no path; received {self.proxy!r}")
        if self.proxy and not self.accounts:
            raise UsageError("--proxy requires --accounts")
        if not is_loopback(self.host) and not (self.accounts and self.is_encrypted):
            raise UsageError(
                f"--host={self.host} is not a loopback address, so it requires --accounts, "
                "and either --certificate with --key, or --proxy"
            )
        if self.accounts:
            Accounts(self.accounts).validate_file()

    @classmethod
    def from_flags(cls, flag_values: flags.FlagValues) -> Self:
        """Returns the configuration in the parsed flags of `define_flags`."""
        return cls(**{field.name: getattr(flag_values, field.name) for field in dataclasses.fields(cls)})

    @property
    def is_encrypted(self) -> bool:
        """Whether browsers connect over HTTPS."""
        return bool(self.certificate or self.proxy)


def is_loopback(host: str) -> bool:
    """Returns whether `host` is `localhost` or a loopback IP address."""
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def define_flags(flag_values: flags.FlagValues) -> None:
    """Defines the flags of `ServerConfig` and `manage_accounts` in `flag_values`."""
    host_help = "The address that the web server binds to. A non-loopback address requires --accounts and HTTPS."
    flags.DEFINE_string("host", ServerConfig.host, host_help, flag_values)
    port_help = "The web server's port. 0 selects a free port."
    flags.DEFINE_integer("port", ServerConfig.port, port_help, 0, 65535, flag_values)
    for name, help_text in _STRING_FLAGS.items():
        flags.DEFINE_string(name, None, help_text, flag_values)


def manage_accounts(flag_values: flags.FlagValues) -> bool:
    """Applies --add_reader and --remove_reader. The password is read from the terminal or from standard input.

    Args:
        flag_values: The parsed flags of `define_flags`.

    Returns:
        Whether either flag was passed.

    Raises:
        UsageError: --accounts is missing, or the name or the password is invalid.
    """
    if flag_values.add_reader is None and flag_values.remove_reader is None:
        return False
    if not flag_values.accounts:
        raise UsageError("--add_reader and --remove_reader require --accounts=FILE")
    accounts = Accounts(flag_values.accounts)
    if flag_values.remove_reader is not None:
        accounts.remove_reader(flag_values.remove_reader)
    if flag_values.add_reader is not None:
        accounts.set_password(flag_values.add_reader, _read_password())
    return True


def _read_password() -> str:
    if not sys.stdin.isatty():
        return sys.stdin.readline().rstrip("\r\n")
    if (password := getpass.getpass()) != getpass.getpass("Repeat the password: "):
        raise UsageError("the two passwords differ")
    return password
