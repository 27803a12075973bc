"""The version check for every stored format."""

from keras_nodules.errors import InputError


class FormatVersionError(InputError):
    """A file was written by a newer release."""


def check_format_version(path: object, version: int, supported_version: int) -> None:
    """Rejects a file whose format is newer than this release supports.

    Args:
        path: The file, for the error message.
        version: The format version stored in the file.
        supported_version: The highest version that the caller reads.

    Raises:
        FormatVersionError: `version` exceeds `supported_version`.
    """
    if version > supported_version:
        raise FormatVersionError(
            path, f"format {version} needs a newer keras_nodules; this release reads formats up to {supported_version}"
        )
