"""What a browser's cookie holds: the id of a reader's session or, without accounts, the access token."""

import secrets
import time
from pathlib import Path

from keras_nodules import storage
from keras_nodules.store import Store
from keras_nodules.store.records import SERVICE_DIRECTORY
from keras_nodules.web.accounts import Accounts

SESSION_LIFETIME_S = 12 * 3600


class Sessions:
    """The readers' sessions. The database has only a hash of each id, and they outlast a restart.

    Args:
        store: The results database.
        accounts: The readers who may sign in.
    """

    def __init__(self, store: Store, accounts: Accounts) -> None:
        self._store, self._accounts = store, accounts

    def sign_in(self, name: str, password: str) -> str | None:
        """Returns the id of a new session, or None if `name` and `password` are not accepted."""
        if not (fingerprint := self._accounts.verify_password(name, password)):
            return None
        session_id, now = secrets.token_urlsafe(), time.time()
        with self._store.transaction():
            self._store.execute("DELETE FROM sessions WHERE expires <= ?", now)
            row = storage.hash_text(session_id), fingerprint, now + SESSION_LIFETIME_S
            self._store.execute("INSERT INTO sessions VALUES (?, ?, ?)", *row)
        return session_id

    def sign_out(self, session_id: str) -> None:
        """Ends the session `session_id`, if it exists."""
        self._store.execute("DELETE FROM sessions WHERE id_hash = ?", storage.hash_text(session_id))

    def find_reader(self, session_id: str) -> str | None:
        """Returns the name of the reader of the session `session_id`, or None if it is unknown or has ended."""
        query = "SELECT account FROM sessions WHERE id_hash = ? AND expires > ?"
        rows = self._store.query(query, storage.hash_text(session_id), time.time())
        return self._accounts.find_reader(rows[0]["account"]) if rows else None


def load_access_token(results_directory: Path) -> str:
    """Returns the access token of `results_directory`. The first call creates it, in a file only its owner can read."""
    path = results_directory / SERVICE_DIRECTORY / "token"
    if not (path.exists() and (token := path.read_text(encoding="utf-8", errors="replace").strip())):
        token = secrets.token_hex(24)
        storage.write_bytes(path, f"{token}\n".encode(), private=True)
    return token
