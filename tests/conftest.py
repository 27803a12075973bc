import contextlib
import os
import socket
import sys
import tarfile
import tempfile
from pathlib import Path

import hypothesis
import numpy as np
import pandas as pd
import pydicom
import pytest
import SimpleITK as sitk
from pydicom import uid

from keras_nodules import cli, ct
from keras_nodules.zoo import runtime

if "PYTEST_XDIST_WORKER" in os.environ:  # The xdist workers already use all cores.
    os.environ |= dict.fromkeys(["TF_NUM_INTRAOP_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"], "1")
KERAS_HOME = tempfile.TemporaryDirectory()
os.environ["KERAS_HOME"] = KERAS_HOME.name
# The environment of `runtime.start_tensorflow`, for test modules that import TensorFlow themselves.
os.environ |= {"KERAS_BACKEND": "tensorflow", "TF_CPP_MIN_LOG_LEVEL": "3"}
runtime.enable_onednn()

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
hypothesis.settings.load_profile("seeded")

REAL_DATA = Path(__file__).resolve().parents[2] / "shared" / "data"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Assigns each file, and all of tests/serving, to dataset xdist worker, so that shared fixtures are built once."""
    for item in items:
        group = item.path.parent if item.path.parent.name == "serving" else item.path
        item.add_marker(pytest.mark.xdist_group(f"{group.parent.name}.{group.stem}"))


class DicomWriter:
    """Writes images as DICOM CT series."""

    patient_name = "Doe^Jane"

    def build_slices(self, image, *, series="1.2.3", **tags):
        direction = np.reshape(image.GetDirection(), (3, 3))
        slices = []
        for slice_index, plane in enumerate(sitk.GetArrayFromImage(image)):
            dataset = pydicom.Dataset()
            dataset.file_meta = pydicom.FileMetaDataset()
            dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
            dataset.SOPClassUID, dataset.SOPInstanceUID, dataset.Modality = (
                uid.CTImageStorage,
                f"{series}.{slice_index}",
                "CT",
            )
            dataset.PatientName, dataset.PatientID = self.patient_name, "7"
            dataset.StudyInstanceUID, dataset.SeriesInstanceUID, dataset.InstanceNumber = "1.2", series, 1
            dataset.ImagePositionPatient = np.round(
                image.TransformIndexToPhysicalPoint((0, 0, slice_index)), 4
            ).tolist()
            dataset.ImageOrientationPatient = direction.T[:2].ravel().round(8).tolist()
            dataset.PixelSpacing = list(image.GetSpacing()[1::-1])
            self.set_pixels(dataset, plane)
            dataset.update(tags)
            slices.append(dataset)
        return slices

    def set_pixels(self, dataset, values, *, slope=1, intercept=-1024, dtype=np.int16, bits=16):
        dataset.RescaleSlope, dataset.RescaleIntercept = slope, intercept
        stored = ((values.astype(float) - intercept) / slope).astype(dtype)
        dataset.set_pixel_data(stored, "MONOCHROME2", bits, generate_instance_uid=False)

    def write_series(self, directory, slices):
        """Writes `slices` under shuffled file names without a suffix, and returns their paths."""
        directory.mkdir(parents=True, exist_ok=True)
        names = np.random.default_rng(0).permutation(len(slices)) + len(list(directory.iterdir()))
        paths = [directory / f"IM{name}" for name in names]
        for dataset, path in zip(slices, paths, strict=True):
            dataset.save_as(path, enforce_file_format=True)
        return paths


@pytest.fixture(scope="session")
def dicom():
    return DicomWriter()


@pytest.fixture(scope="session")
def real_data():
    if not REAL_DATA.is_dir():
        pytest.skip("needs the LIDC-IDRI and LUNA16 files in ../shared/data")
    return REAL_DATA


@pytest.fixture(scope="session")
def real_series(real_data, tmp_path_factory):
    """The DICOM directory of LIDC-IDRI-0001."""
    directory = tmp_path_factory.mktemp("dicom")
    with tarfile.open(real_data / "lidc" / "dicom" / "LIDC-IDRI-0001.tar.xz") as archive:
        archive.extractall(directory, filter="data")
    return directory / "LIDC-IDRI-0001"


@pytest.fixture(scope="session")
def study(tmp_path_factory):
    """A miniature LUNA16: three small phantoms in subset directories, with annotations.csv and candidates.csv."""
    directory = tmp_path_factory.mktemp("study")
    annotations, candidates = [], []
    for index in range(3):
        image, nodules = ct.phantom(index, size_mm=(128, 96, 96), nodules=[(-27, 2, 5, 12), (28, -3, -8, 8 + index)])
        (directory / f"subset{index}").mkdir()
        sitk.WriteImage(image, directory / f"subset{index}" / f"1.2.{index}.mhd")
        annotations += [(f"1.2.{index}", *row, rating) for row, rating in zip(nodules, (4.5, 2), strict=True)]
        negatives = np.random.default_rng(index).uniform((15, -15, 12), (35, 15, 25), (12, 3))
        candidates += [(f"1.2.{index}", *position, 0) for position in negatives]
        candidates += [(f"1.2.{index}", *nodules[0, :3] + 1, 1)]
    point_columns = ["seriesuid", "coordX", "coordY", "coordZ"]
    pd.DataFrame(annotations, columns=[*point_columns, "diameter_mm", "malignancy"]).to_csv(
        directory / "annotations.csv", index=False
    )
    pd.DataFrame(candidates, columns=[*point_columns, "class"]).to_csv(directory / "candidates.csv", index=False)
    return directory


@pytest.fixture(scope="session")
def shards(study, tmp_path_factory):
    directory = tmp_path_factory.mktemp("shards")
    tables = [f"--{name}={study / name}.csv" for name in ("annotations", "candidates")]
    assert cli.main(["prepare", str(study), *tables, f"--output={directory}"]) == 0
    return directory


@pytest.fixture
def find_free_ports():
    def find_ports(count):
        with contextlib.ExitStack() as stack:
            return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]

    return find_ports


@pytest.fixture
def run_command(capfd):
    """Runs `keras-nodules` in this process, and returns its exit status, stdout and stderr."""

    def run(*arguments):
        if "tensorflow" in sys.modules:
            # Device discovery logs once per process. A command silences that only when it imports TensorFlow itself.
            runtime.start_tensorflow()
            sys.modules["tensorflow"].config.list_physical_devices()
        capfd.readouterr()
        return cli.main(list(map(str, arguments))), *capfd.readouterr()

    return run
