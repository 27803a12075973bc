"""Opens associations with a remote application entity."""

import contextlib
import socket
from collections.abc import Iterable, Iterator

import pynetdicom
from pydicom import uid
from pynetdicom import evt

from keras_nodules.pacs.settings import Peer

TIMEOUT_S = 30


class PeerError(Exception):
    """A request to a remote application entity failed. The message gives the cause, and names no patient."""


@contextlib.contextmanager
def open_association(peer: Peer, ae_title: str, sop_classes: Iterable[str]) -> Iterator[pynetdicom.Association]:
    """Requests an association, and releases it after the block.

    Args:
        peer: The called entity.
        ae_title: The calling AE title.
        sop_classes: The abstract syntaxes to propose, each in explicit and implicit VR little endian.

    Yields:
        The association. It is not established if the peer has rejected every presentation context.

    Raises:
        PeerError: The peer cannot be reached, or rejects the association.
    """
    entity = pynetdicom.AE(ae_title)
    entity.connection_timeout = entity.acse_timeout = entity.dimse_timeout = TIMEOUT_S
    for sop_class in sop_classes:
        entity.add_requested_context(sop_class, [uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian])
    handlers: list = [(evt.EVT_CONN_OPEN, _configure_socket)]
    try:
        association = entity.associate(peer.host, peer.port, ae_title=peer.title, evt_handlers=handlers)
    except OSError, UnicodeError:
        raise PeerError(f"the host name {peer.host} cannot be resolved") from None
    if association.is_rejected:
        raise PeerError(f"it rejects the calling AE title {ae_title}, or the called AE title {peer.title}")
    if not association.is_established and not association.rejected_contexts:
        raise PeerError(f"no association with {peer.host}:{peer.port} within {TIMEOUT_S} s")
    try:
        yield association
    finally:
        association.release()


def _configure_socket(event: evt.Event) -> None:
    connection = event.assoc.dul.socket.socket  # type: ignore[union-attr]
    connection.settimeout(TIMEOUT_S)  # type: ignore[union-attr]
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # type: ignore[union-attr]
