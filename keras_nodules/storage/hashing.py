"""SHA-256 digests, as 64 hexadecimal digits.

They are stored in file names, databases and model cards, so a change to an encoding here requires a migration.
"""

import hashlib
import json
from collections.abc import Buffer

from keras_nodules.storage.paths import AnyPath


def hash_bytes(content: Buffer) -> str:
    """Returns the digest of `content`, which is bytes or a contiguous array."""
    return hashlib.sha256(content).hexdigest()


def hash_text(text: str) -> str:
    """Returns the digest of `text` encoded as UTF-8."""
    return hash_bytes(text.encode())


def hash_json(value: object, *, sort_keys: bool = False) -> str:
    """Hashes the JSON encoding of a value.

    Args:
        value: Any value that `json.dumps` accepts.
        sort_keys: Whether the digest is independent of the order of dictionary keys.

    Returns:
        The digest.
    """
    return hash_text(json.dumps(value, sort_keys=sort_keys))


def hash_file(path: AnyPath) -> str:
    """Returns the digest of the content of the local or remote file `path`, which is read in chunks."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
