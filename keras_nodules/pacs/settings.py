"""The service's configuration: where it listens, who may send to it, and where its results go."""

import dataclasses
import ipaddress
import re
import socket
from pathlib import Path
from typing import Self

from keras_nodules import cohort
from keras_nodules.errors import UsageError

AE_TITLE = "KERAS_NODULES"
OBJECT_KINDS = ("sr", "seg", "images", "pdf")
_TITLE_PATTERN = r"(?P<title>(?! )[ -\[\]-~]{1,16}(?<! ))"  # ASCII without the backslash, and without padding.


@dataclasses.dataclass(frozen=True)
class Peer:
    """A remote DICOM application entity that the service calls.

    Attributes:
        title: Its AE title.
        host: Its host name or IP address.
        port: Its TCP port.
    """

    title: str
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> Self:
        """Returns the peer that `text` gives as TITLE@HOST:PORT, or raises `UsageError`."""
        match = re.fullmatch(rf"{_TITLE_PATTERN}@\[?(?P<host>[\w.:-]+)\]?:(?P<port>\d+)", text.strip())
        if not match or not 0 < int(match["port"]) < 2**16:
            raise UsageError(f"a DICOM peer must be TITLE@HOST:PORT, such as PACS@10.0.0.5:104; received {text!r}")
        return cls(match["title"], match["host"], int(match["port"]))

    def __str__(self) -> str:
        return f"{self.title}@{self.host}:{self.port}"


@dataclasses.dataclass(frozen=True)
class Sender:
    """An allowed origin of associations. An AE title alone is not accepted, because any client can claim it.

    Attributes:
        network: The address or network.
        title: The required calling AE title, or None for any.
    """

    network: ipaddress.IPv4Network | ipaddress.IPv6Network
    title: str | None = None

    @classmethod
    def parse(cls, text: str) -> Self:
        """Returns the sender that `text` gives as [TITLE@]ADDRESS, or raises `UsageError`."""
        try:
            if match := re.fullmatch(rf"(?:{_TITLE_PATTERN}@)?(?P<network>[^@]+)", text.strip()):
                return cls(ipaddress.ip_network(match["network"]), match["title"])
        except ValueError:
            pass
        raise UsageError(
            f"a sender must be an IP address or a network, such as PACS@10.0.0.5 or 10.1.0.0/24; received {text!r}"
        )

    def contains_address(self, address: str) -> bool:
        """Returns whether `address`, which may be IPv4-mapped, is in `network`."""
        ip_address = ipaddress.ip_address(address)
        return (getattr(ip_address, "ipv4_mapped", None) or ip_address) in self.network


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """The options of `serve`, except those of the web server.

    Attributes:
        output: The results directory.
        options: The models and the options of inference.
        overwrite: Whether to replace results of other settings.
        imports: The modules that `--import` named. The inference process imports them again.
        ae_title: The service's AE title, both called and calling.
        host: The address that the DICOM server binds to.
        port: Its port. 0 selects a free one.
        senders: Who may connect. Without any, `host` must be a loopback address.
        destination: Where results are sent.
        send_objects: Which of `OBJECT_KINDS` are sent.
        archive: Where priors are queried and retrieved.
        watch: A directory whose new files are copied to the inbox.
        series_timeout_s: The time without a new file after which a series is processed.
        study_timeout_s: The time without a new file after which a study is complete, and its results are sent.
        retention_days: The age at which received files are deleted, or None to keep them.
    """

    output: Path
    options: cohort.Options = dataclasses.field(default_factory=cohort.Options)
    overwrite: bool = False
    imports: tuple[str, ...] = ()
    ae_title: str = AE_TITLE
    host: str = "127.0.0.1"
    port: int = 11112
    senders: tuple[Sender, ...] = ()
    destination: Peer | None = None
    send_objects: tuple[str, ...] = OBJECT_KINDS
    archive: Peer | None = None
    watch: Path | None = None
    series_timeout_s: float = 2.0
    study_timeout_s: float = 60.0
    retention_days: float | None = None

    def __post_init__(self) -> None:
        if not re.fullmatch(_TITLE_PATTERN, self.ae_title):
            raise UsageError(f"--ae_title must be 1 to 16 ASCII characters, without \\; received {self.ae_title!r}")
        if not self.send_objects or set(self.send_objects) - set(OBJECT_KINDS):
            expected, received = ",".join(OBJECT_KINDS), ",".join(self.send_objects)
            raise UsageError(f"--send_objects must be one or more of {expected}; received {received!r}")
        if not self.senders and not _is_loopback(self.host):
            raise UsageError(f"a DICOM port that is not on loopback needs --senders; received the host {self.host!r}")
        if self.watch:
            watch, output = self.watch.resolve(), self.output.resolve()
            if not watch.is_dir():
                raise UsageError(f"--watch must be a directory; received '{self.watch}'")
            if watch.is_relative_to(output) or output.is_relative_to(watch):
                raise UsageError(
                    "--watch and --output must not lie within each other, or results would be read as input"
                )


def _is_loopback(host: str) -> bool:
    try:
        return all(ipaddress.ip_address(address[0]).is_loopback for *_, address in socket.getaddrinfo(host, None))
    except OSError, UnicodeError:
        return False
