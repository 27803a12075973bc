"""Writers for findings: tables, JSON, HTML pages, label maps and DICOM objects. Imports no TensorFlow.

>>> findings = keras_nodules.analyze("path/to/scan")
>>> page_path = report.write(findings, "path/to/scan", "results")
"""

from keras_nodules.report.json_writer import read
from keras_nodules.report.results import Results, open_output
from keras_nodules.report.scan_files import export_scans, get_report_path, register
from keras_nodules.report.subject import Subject
from keras_nodules.report.table_export import export_tables
from keras_nodules.report.writing import write, write_cohort, write_scan
from keras_nodules.store import Outcome
from keras_nodules.store.serialization import from_dict, to_dict

__all__ = [
    "Outcome",
    "Results",
    "Subject",
    "export_scans",
    "export_tables",
    "from_dict",
    "get_report_path",
    "open_output",
    "read",
    "register",
    "to_dict",
    "write",
    "write_cohort",
    "write_scan",
]
