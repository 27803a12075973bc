"""Slabs of one acquisition form one scan, and two acquisitions are never interleaved."""

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from hypothesis import given
from hypothesis import strategies as st

from keras_nodules import ct

SLABS = [range(14), range(12, 26), range(24, 36)]


@pytest.fixture(scope="module")
def make_slices(dicom):
    """Builds slices 2.5 mm apart at `indices`, in that order. Their value and UID encode the acquisition."""

    def build_slices(indices, acquisition=1, *, shift=0.0, first_number=None, **tags):
        image = sitk.Image(4, 4, 36, sitk.sitkInt16) - 100 * acquisition
        image.SetSpacing((1, 1, 2.5))
        image.SetOrigin((0, 0, shift))
        all_slices = dicom.build_slices(image, **tags)
        for order_index, index in enumerate(indices):
            all_slices[index].SOPInstanceUID = f"{acquisition}.{index}"
            if first_number is not None:
                all_slices[index].InstanceNumber = first_number + order_index
        return [all_slices[index] for index in indices]

    return build_slices


@pytest.fixture(scope="module")
def find_slice_ids(dicom, tmp_path_factory):
    """Returns the (acquisition, index) of each slice of each scan that `ct.find` returns."""

    def find(slices):
        directory = tmp_path_factory.mktemp("series")
        dicom.write_series(directory, slices)
        sources, skipped = ct.find(directory)
        assert not any(entry.failed for entry in skipped)
        return [
            [tuple(map(int, instance.uid.split("."))) for instance in source.list_instances()] for source in sources
        ]

    return find


def build_expected_ids(*acquisitions):
    return [[(acquisition, index) for index in range(36)] for acquisition in acquisitions]


@pytest.mark.parametrize("numbers", [(1, 2, 3), (3, 2, 1), (2, 3, 1)])
def test_find_joins_overlapping_slabs(numbers, make_slices, find_slice_ids):
    slices = [
        dataset for n, slab in zip(numbers, SLABS, strict=True) for dataset in make_slices(slab, n, AcquisitionNumber=n)
    ]
    assert find_slice_ids(slices) == [[(numbers[index // 12], index) for index in range(36)]]


def test_find_joins_slabs_identified_by_instance_number(make_slices, find_slice_ids):
    slices = [dataset for n, slab in enumerate(SLABS, 1) for dataset in make_slices(slab, n, first_number=100 * n)]
    assert find_slice_ids(slices) == [[(1 + index // 12, index) for index in range(36)]]


@pytest.mark.parametrize("shift", [0, 1.25])
def test_find_separates_two_multi_slab_acquisitions(shift, make_slices, find_slice_ids):
    slices = [
        dataset
        for acquisition in (1, 2)
        for n, slab in enumerate(SLABS)
        for dataset in make_slices(slab, acquisition, shift=shift * acquisition, AcquisitionNumber=3 * acquisition + n)
    ]
    assert find_slice_ids(slices) == build_expected_ids(1, 2)


@pytest.mark.parametrize("shift", [0, 1.25, -0.7])
@pytest.mark.parametrize("keyword", ["InstanceNumber", "AcquisitionTime", "AcquisitionNumber"])
def test_find_separates_acquisitions_by_slice_order(keyword, shift, make_slices, find_slice_ids):
    slices = make_slices(range(36), 1) + make_slices(range(36), 2, shift=shift)
    for order_index, dataset in enumerate(slices):
        setattr(
            dataset,
            keyword,
            f"10{order_index // 60:02}{order_index % 60:02}" if keyword == "AcquisitionTime" else order_index,
        )
    assert find_slice_ids(slices) == build_expected_ids(1, 2)


def test_read_rejects_acquisitions_with_identical_instance_numbers(make_slices, dicom, tmp_path, assert_rejected):
    dicom.write_series(
        tmp_path, make_slices(range(36), 1, first_number=1) + make_slices(range(36), 2, shift=1.25, first_number=1)
    )
    assert_rejected(tmp_path, "two acquisitions are mixed")


def test_find_separates_slabs_with_large_overlap(make_slices, find_slice_ids):
    scans = find_slice_ids(
        make_slices(range(10, 36), 1, AcquisitionNumber=1) + make_slices(range(26), 2, AcquisitionNumber=2)
    )
    assert [len(scan) for scan in scans] == [26, 26]


def test_find_skips_bolus_tracking_slices(make_slices, find_slice_ids):
    monitoring_slices = [dataset for n in range(2, 6) for dataset in make_slices([20], n, AcquisitionNumber=n)]
    assert find_slice_ids(monitoring_slices + make_slices(range(36), AcquisitionNumber=9)) == build_expected_ids(1)


@given(
    st.permutations(range(12)) | st.integers(0, 11).map(lambda order_index: np.roll(range(12), order_index).tolist())
)
def test_find_keeps_acquisition_with_shuffled_instance_numbers(make_slices, find_slice_ids, order):
    assert find_slice_ids(make_slices(order, first_number=1)) == [build_expected_ids(1)[0][:12]]


@pytest.mark.parametrize("shift", [0, 1.25])
@pytest.mark.parametrize("keyword", ["KVP", "MonoenergeticEnergyEquivalent"])
def test_find_separates_energies(keyword, shift, make_slices, find_slice_ids):
    slices = []
    for acquisition, energy in [(2, 140), (1, 80)]:
        item = pydicom.Dataset()
        item.MonoenergeticEnergyEquivalent = energy
        tags = {"KVP": energy} if keyword == "KVP" else {"MultienergyCTCharacteristicsSequence": [item]}
        slices += make_slices(range(36), acquisition, shift=shift * acquisition, first_number=1, **tags)
    assert find_slice_ids(slices) == build_expected_ids(1, 2)


@pytest.mark.parametrize(
    "voltages", [[100] * 18 + [120] * 18, np.random.default_rng(0).integers(119, 122, 36).tolist()]
)
def test_find_keeps_acquisition_whose_voltage_varies_along_z(voltages, make_slices, find_slice_ids):
    slices = make_slices(range(36), first_number=1)
    for dataset, voltage in zip(slices, voltages, strict=True):
        dataset.KVP = voltage
    assert find_slice_ids(slices) == build_expected_ids(1)
