import pytest

from keras_nodules import clinical

SCANS = {"1.2.1": "00123", "1.2.2": "00123", "1.2.3": "P7", "007": ""}


@pytest.fixture
def read_patients(tmp_path):
    """Returns a function that reads the content of patients.csv and readings.csv for `SCANS`."""

    def write_file(content, name):
        if content is None:
            return None
        (tmp_path / name).write_bytes(content.encode())
        return tmp_path / name

    def read_contents(patients=None, readings=None):
        return clinical.read(write_file(patients, "patients.csv"), write_file(readings, "readings.csv"), SCANS)

    return read_contents
