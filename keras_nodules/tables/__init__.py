"""Reads and writes every CSV file: manifests, annotations, candidates, feedback and clinical files.

A table is a DataFrame indexed by each row's line number in the file. The columns that its reader defines have their
canonical names and are validated; all other columns are kept as text.
"""

from keras_nodules.tables.csv_io import FILE_NAME_PATTERN, ID_COLUMNS, format_row, is_personal_column, write
from keras_nodules.tables.hit_criterion import compute_hit_distances, match_hits
from keras_nodules.tables.readers import (
    LIDC_CHARACTERISTICS,
    RATINGS_BY_TYPE,
    UNMEASURED_DIAMETER_MM,
    read_annotations,
    read_candidates,
    read_clinical,
    read_excluded,
    read_feedback,
    read_manifest,
    read_predictions,
    read_scan_list,
    read_seriesuids,
)
from keras_nodules.tables.validation import (
    POSITION,
    SPHERE,
    numeric_columns,
    parse_bounded_columns,
    parse_dates,
    reject_rows,
    require_inside_scan,
    require_known_scans,
    select_text_columns,
)

__all__ = [
    "FILE_NAME_PATTERN",
    "ID_COLUMNS",
    "LIDC_CHARACTERISTICS",
    "POSITION",
    "RATINGS_BY_TYPE",
    "SPHERE",
    "UNMEASURED_DIAMETER_MM",
    "compute_hit_distances",
    "format_row",
    "is_personal_column",
    "match_hits",
    "numeric_columns",
    "parse_bounded_columns",
    "parse_dates",
    "read_annotations",
    "read_candidates",
    "read_clinical",
    "read_excluded",
    "read_feedback",
    "read_manifest",
    "read_predictions",
    "read_scan_list",
    "read_seriesuids",
    "reject_rows",
    "require_inside_scan",
    "require_known_scans",
    "select_text_columns",
    "write",
]
