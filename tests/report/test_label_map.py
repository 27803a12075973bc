import resource
import signal

import numpy as np
import pytest
import SimpleITK as sitk

from keras_nodules.report import label_map


def test_write_nifti_raises_on_truncated_file(tmp_path):
    image = sitk.GetImageFromArray(np.random.default_rng(0).integers(9, size=(20, 20, 20), dtype=np.uint8))
    label_map.write_nifti(image, tmp_path / "complete.nii.gz")
    limits, previous_handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    with pytest.raises(OSError, match=r"No space left.*truncated\.nii\.gz"):
        try:
            resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
            label_map.write_nifti(image, tmp_path / "truncated.nii.gz")
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
            signal.signal(signal.SIGXFSZ, previous_handler)
