"""Exceptions for invalid input and invalid calls, as opposed to bugs. Each message is one line."""


class InputError(ValueError):
    """A file, or its content, is invalid or cannot be accessed.

    Directories and files are often named after patients, so only `cause` may be written to an output.

    Attributes:
        path: The file or directory, or None for values in memory.
        cause: The description of the error, without any file name.
        detail: A suffix for the terminal only, such as the names of the files within `path`.
        line: The line number, if `path` is a table.
    """

    def __init__(self, path: object, cause: str, detail: object = "", line: int | None = None) -> None:
        self.path, self.cause, self.detail, self.line = None if path is None else str(path), cause, str(detail), line
        super().__init__(self.path, cause, self.detail, line)

    def __str__(self) -> str:
        location = self.path if self.line is None else f"{self.path}, line {self.line}"
        return f"{location}: " * bool(location) + self.cause + f" [{self.detail}]" * bool(self.detail)


class UsageError(ValueError):
    """An argument is invalid. The message names the parameter, the expected value and the received value."""
