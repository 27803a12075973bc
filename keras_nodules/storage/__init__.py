"""Local paths and URLs, atomic writes, hashing, format versions, and the ownership of an output directory."""

from keras_nodules.storage.atomic import translate_write_errors, write_atomically, write_bytes, write_json
from keras_nodules.storage.hashing import hash_bytes, hash_file, hash_json, hash_text
from keras_nodules.storage.local_cache import fetch_local_copy, get_staging_directory, upload_staged_files
from keras_nodules.storage.output_manifest import (
    METADATA_DIRECTORY,
    OutputLockedError,
    OutputManifest,
    acquire_output,
    acquire_output_file,
    has_header,
    require_same_settings,
)
from keras_nodules.storage.paths import AnyPath, PathLike, require_local_path, resolve_path
from keras_nodules.storage.versions import FormatVersionError, check_format_version

__all__ = [
    "METADATA_DIRECTORY",
    "AnyPath",
    "FormatVersionError",
    "OutputLockedError",
    "OutputManifest",
    "PathLike",
    "acquire_output",
    "acquire_output_file",
    "check_format_version",
    "fetch_local_copy",
    "get_staging_directory",
    "has_header",
    "hash_bytes",
    "hash_file",
    "hash_json",
    "hash_text",
    "require_local_path",
    "require_same_settings",
    "resolve_path",
    "translate_write_errors",
    "upload_staged_files",
    "write_atomically",
    "write_bytes",
    "write_json",
]
