"""Local paths, and URLs such as s3://bucket/directory."""

import os
import re
from pathlib import Path
from typing import cast

from keras_nodules.errors import InputError, UsageError

type PathLike = str | os.PathLike[str]
# For a URL the runtime type is `UPath`, which has the same methods but which `Path` and `open` do not accept.
type AnyPath = Path

_URL_PATTERN = re.compile(r"(?P<scheme>[a-z][a-z0-9]+)://[^/]*")
_reachable_stores: set[str] = set()


def resolve_path(path: PathLike) -> AnyPath:
    """Converts a local path or a URL to a path object. Shards and training runs may be stored at a URL.

    Args:
        path: A local path, or a URL with a scheme that fsspec supports.

    Returns:
        A plain `Path` for a local path, and otherwise a `UPath`.

    Raises:
        UsageError: The scheme is unknown, or its client library is not installed.
        InputError: The object store cannot be reached.
    """
    text = str(path)
    if not (store := _URL_PATTERN.match(text)):
        return Path(text)
    from upath import UPath  # Imported lazily: it loads fsspec, which local paths do not need.

    # Directory listings are not cached, because other processes write to the same store.
    options: dict = {"use_listings_cache": False}
    if store["scheme"] == "s3" and (endpoint := os.environ.get("S3_ENDPOINT")):
        options["endpoint_url"] = endpoint if "://" in endpoint else f"https://{endpoint}"
    try:
        url = UPath(text, **options)
        _ = url.fs
    except ImportError as error:
        raise UsageError(f"{text}: a URL needs the io extra of keras-nodules ({error})") from error
    except ValueError as error:
        raise UsageError(f"{text}: {error}") from error
    if store[0] not in _reachable_stores:
        try:
            url.exists()
        except Exception as error:  # Each client library has its own exception types, such as for missing credentials.
            raise InputError(text, "the store cannot be reached", error) from error
        _reachable_stores.add(store[0])
    return Path(url.path) if url.protocol == "file" else cast(AnyPath, url)


def require_local_path(path: PathLike) -> Path:
    """Validates an output that does not support URLs. `Path` alone would turn gs://bucket into a local directory.

    Args:
        path: The output file or directory.

    Returns:
        `path` as a `Path`.

    Raises:
        UsageError: `path` is a URL.
    """
    if _URL_PATTERN.match(str(path)):
        raise UsageError(f"the output must be a local path; received '{path}'")
    return Path(str(path))
