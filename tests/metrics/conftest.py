import pandas as pd
import pytest

from keras_nodules import tables


@pytest.fixture(scope="session")
def build_table():
    """Returns a function that builds a table from a value column's name and (seriesuid, x, value) rows."""
    return lambda name, rows: pd.DataFrame(rows, columns=["seriesuid", "coordX", name]).assign(coordY=0.0, coordZ=0.0)


@pytest.fixture(scope="session")
def deeplung(real_data):
    """DeepLung's submission, LUNA16's nodules and its excluded findings."""
    directory = real_data / "luna16"
    return (
        tables.read_predictions(directory / "deeplung_submission.csv.gz"),
        tables.read_annotations(directory / "annotations.csv"),
        tables.read_excluded(directory / "annotations_excluded.csv.gz"),
    )
