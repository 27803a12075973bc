"""Readers' names and password hashes. The file is read for every request, so a change needs no restart."""

import collections
import json
import threading
import time
from pathlib import Path

from werkzeug import security

from keras_nodules import storage
from keras_nodules.errors import InputError, UsageError

FORMAT_VERSION = 1
MAX_NAME_LENGTH = 100
MIN_PASSWORD_LENGTH = 12
MAX_ATTEMPTS_PER_MINUTE = 5


def validate_reader_name(text: str) -> str:
    """Returns `text` without surrounding spaces, or raises `UsageError` if it is not a valid reader's name."""
    name = text.strip()
    if not 0 < len(name) <= MAX_NAME_LENGTH or not name.isprintable():
        raise UsageError(f"a reader's name must have 1 to {MAX_NAME_LENGTH} printable characters")
    return name


class Accounts:
    """An accounts file. Names are case-insensitive. Every method raises `InputError` if the file is damaged.

    Args:
        path: The JSON file. `set_password` creates it.

    Example:
        >>> web.Accounts("readers.json").set_password("Ann", "twelve characters or more")
    """

    def __init__(self, path: storage.PathLike) -> None:
        self.path = Path(path)
        self._attempt_times: dict[str, collections.deque[float]] = {}
        self._lock = threading.Lock()

    def validate_file(self) -> None:
        """Raises `InputError` if the file is missing or damaged."""
        self._read_accounts()

    def set_password(self, name: str, password: str) -> None:
        """Adds a reader, or changes a reader's password, which ends the reader's sessions.

        Args:
            name: The reader's name.
            password: The new password. Only its scrypt hash is stored.

        Raises:
            UsageError: `name` is invalid, or `password` is too short.
        """
        name = validate_reader_name(name)
        if len(password) < MIN_PASSWORD_LENGTH:
            raise UsageError(
                f"a password must have at least {MIN_PASSWORD_LENGTH} characters; received {len(password)}"
            )
        accounts = self._read_accounts() if self.path.exists() else {}
        accounts[name.casefold()] = {"name": name, "hash": security.generate_password_hash(password)}
        self._write_accounts(accounts)

    def remove_reader(self, name: str) -> None:
        """Removes the account `name`, which ends its sessions. Raises `UsageError` if it does not exist."""
        accounts = self._read_accounts()
        if accounts.pop(name.strip().casefold(), None) is None:
            raise UsageError(f"--remove_reader must name a reader in {self.path}; received {name!r}")
        self._write_accounts(accounts)

    def verify_password(self, name: str, password: str) -> str | None:
        """Checks a sign-in attempt. Past `MAX_ATTEMPTS_PER_MINUTE` failures, the correct password fails too.

        Args:
            name: The name as it was typed.
            password: The password as it was typed.

        Returns:
            The account's fingerprint, which changes with its password, or None if the attempt failed.
        """
        folded_name = name.strip().casefold()
        if (account := self._read_accounts().get(folded_name)) is None:
            security.generate_password_hash(password)  # The response time must not reveal which names exist.
            return None
        with self._lock:
            times = self._attempt_times.setdefault(folded_name, collections.deque(maxlen=MAX_ATTEMPTS_PER_MINUTE))
            is_allowed = len(times) < MAX_ATTEMPTS_PER_MINUTE or time.monotonic() - times[0] > 60
            if is_allowed:
                times.append(time.monotonic())
        if not security.check_password_hash(account["hash"], password) or not is_allowed:
            return None
        with self._lock:
            times.clear()
        return _compute_fingerprint(account)

    def find_reader(self, fingerprint: str | None) -> str | None:
        """Returns the name of the account with this `fingerprint` from `verify_password`, or None."""
        accounts = self._read_accounts().values()
        return next((account["name"] for account in accounts if _compute_fingerprint(account) == fingerprint), None)

    def _read_accounts(self) -> dict[str, dict[str, str]]:
        try:
            content = json.loads(self.path.read_bytes())
            storage.check_format_version(self.path, content["format_version"], FORMAT_VERSION)
            return content["readers"]
        except OSError as error:
            raise InputError(self.path, f"the accounts cannot be read: {error.strerror}") from None
        except KeyError, TypeError, UnicodeError, json.JSONDecodeError:
            raise InputError(self.path, "damaged, or not a file of readers' accounts") from None

    def _write_accounts(self, accounts: dict[str, dict[str, str]]) -> None:
        content = {"format_version": FORMAT_VERSION, "readers": accounts}
        storage.write_bytes(self.path, (json.dumps(content, indent=2) + "\n").encode(), private=True)


def _compute_fingerprint(account: dict[str, str]) -> str:
    return storage.hash_text(account["hash"])
