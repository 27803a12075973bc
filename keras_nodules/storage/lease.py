"""A lock for object stores, which cannot release one when its process dies: a lease that the holder keeps renewing."""

import contextlib
import threading
import time
from collections.abc import Iterator
from typing import Any

LEASE_SECONDS = 120
_RENEWALS_PER_LEASE = 6


class LeaseHeldError(Exception):
    """Another process holds the lease."""


@contextlib.contextmanager
def acquire_lease(url: Any) -> Iterator[None]:
    """Holds a lease until the block ends, or until `LEASE_SECONDS` after the process is killed.

    A lease is the object `url.N`, which contains its expiry time. An expired lease is taken over by creating the next
    N with a conditional write, so that only one of several processes succeeds.

    Args:
        url: The `UPath` that names the lease.

    Raises:
        LeaseHeldError: Another process holds the lease.
    """
    filesystem, is_released = url.fs, threading.Event()
    generations = sorted(int(path.suffix[1:]) for path in url.parent.glob(f"{url.name}.[0-9]*"))
    expired_paths = [f"{url.path}.{generation}" for generation in generations]
    lease_path = f"{url.path}.{max(generations, default=0) + 1}"

    def write_expiry(mode: str) -> None:
        filesystem.pipe_file(lease_path, str(time.time() + LEASE_SECONDS).encode(), mode=mode)

    def renew_lease() -> None:
        while not is_released.wait(LEASE_SECONDS / _RENEWALS_PER_LEASE):
            with contextlib.suppress(OSError):  # The next renewal retries.
                write_expiry("overwrite")

    try:
        with contextlib.suppress(FileNotFoundError):  # Released since it was listed.
            if expired_paths and float(filesystem.cat_file(expired_paths[-1])) > time.time():
                raise LeaseHeldError
        write_expiry("create")
    except FileExistsError:
        raise LeaseHeldError from None
    renewal_thread = threading.Thread(target=renew_lease, daemon=True)
    renewal_thread.start()
    try:
        yield
    finally:
        is_released.set()
        renewal_thread.join()
        with contextlib.suppress(OSError):  # The lease then expires.
            filesystem.rm([lease_path, *expired_paths])
