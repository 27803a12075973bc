"""The workloads of speed.py that run other libraries. Each choice of settings favours the peer."""

import math
from collections.abc import Iterator
from pathlib import Path

import monai
import numpy as np
import SimpleITK as sitk
import timing
import torch
import torch_port
import torchio
from monai import transforms
from monai.apps.detection.networks.retinanet_network import RetinaNet
from monai.networks.blocks.feature_pyramid_network import FeaturePyramidNetwork, LastLevelMaxPool
from monai.networks.nets import resnet

from keras_nodules import zoo

_RETINANET_MM = (0.703125, 0.703125, 1.25)
_SLIDING_WINDOW_SHAPE = (128, 128, 64)


def _read_image(scan: str) -> sitk.Image:
    return sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(scan) if Path(scan).is_dir() else scan)


def time_itk_reading(scan: str) -> float:
    def read_and_resample() -> None:
        image = _read_image(scan)
        size = [round(count * step) for count, step in zip(image.GetSize(), image.GetSpacing(), strict=True)]
        sitk.Resample(
            image, size, sitk.Transform(), sitk.sitkLinear, image.GetOrigin(), (1, 1, 1), image.GetDirection()
        )

    return timing.time_call(read_and_resample)


class _Pyramid(torch.nn.Module):
    """The backbone of MONAI's LUNA16 detector. MONAI's own helper for it needs torchvision."""

    out_channels = 256

    def __init__(self) -> None:
        super().__init__()
        stem: dict = {"n_input_channels": 1, "conv1_t_stride": (2, 2, 1)}
        body = resnet.ResNet(resnet.ResNetBottleneck, [3, 4, 6, 3], resnet.get_inplanes(), **stem)
        self.fine = torch.nn.Sequential(body.conv1, body.bn1, body.act, body.maxpool, body.layer1)
        self.coarse = body.layer2
        self.pyramid = FeaturePyramidNetwork(3, [256, 512], self.out_channels, LastLevelMaxPool(3))

    def forward(self, volume: torch.Tensor) -> dict[str, torch.Tensor]:
        fine = self.fine(volume)
        return self.pyramid({"0": fine, "1": self.coarse(fine)})


def time_retinanet(scan: str) -> float:
    """Returns the network's seconds on one sliding window, scaled to the scan's voxel count without overlap."""
    image = _read_image(scan)
    voxels = image.GetNumberOfPixels() * math.prod(image.GetSpacing()) / math.prod(_RETINANET_MM)
    network = RetinaNet(3, 1, 3, _Pyramid(), size_divisible=(16, 16, 8)).eval()
    with torch.inference_mode():
        return (
            timing.time_call(lambda: network(torch.zeros(1, 1, *_SLIDING_WINDOW_SHAPE)), 1)
            * voxels
            / math.prod(_SLIDING_WINDOW_SHAPE)
        )


def _build_data_loader(dataset: monai.data.Dataset, size: int, epoch_count: int) -> torch.utils.data.DataLoader:
    indices = list(range(len(dataset))) * epoch_count
    workers: dict = {"num_workers": torch.get_num_threads(), "multiprocessing_context": "fork"}  # Avoids re-importing.
    return torch.utils.data.DataLoader(dataset, size, sampler=indices, **workers)


def time_preparation(scan: str, scan_count: int) -> float:
    """Returns the seconds per scan to load, resample and crop on all cores, without lung segmentation or output."""
    pipeline = transforms.Compose(
        [
            transforms.LoadImage(ensure_channel_first=True),
            transforms.Orientation("LPS", labels=(("L", "R"), ("P", "A"), ("I", "S"))),
            transforms.Spacing((1, 1, 1)),
            transforms.CenterSpatialCrop(48),
            transforms.ToNumpy(),
        ]
    )
    return (
        timing.time_call(lambda: list(_build_data_loader(monai.data.Dataset([scan], pipeline), 1, scan_count)), 1)
        / scan_count
    )


def _build_cube_loader(cube_directory: Path, pipeline: monai.transforms.Compose) -> torch.utils.data.DataLoader:
    load: list = [lambda path: torch.from_numpy(np.load(path))[None].float(), pipeline, torch.Tensor.contiguous]
    files = monai.data.Dataset(sorted(cube_directory.glob("*.npy")), transforms.Compose(load))
    return _build_data_loader(files, 32, 100)


def _build_monai_loader(cube_directory: Path) -> torch.utils.data.DataLoader:
    monai.data.set_track_meta(False)
    affine_ranges: dict = {"rotate_range": (math.pi, 0, 0), "scale_range": (0.2,) * 3, "translate_range": (2.5,) * 3}
    warp = transforms.RandAffine(1, spatial_size=(48,) * 3, padding_mode="zeros", cache_grid=True, **affine_ranges)
    crop = transforms.OneOf([warp, transforms.CenterSpatialCrop(48)])
    return _build_cube_loader(
        cube_directory, transforms.Compose([crop, transforms.RandFlip(0.5), transforms.RandGaussianNoise(0.3)])
    )


def time_monai_patch_loading(cube_directory: Path) -> float:
    return timing.time_batches(_build_monai_loader(cube_directory), 10)


def time_training_step(cube_directory: Path, name: str) -> float:
    """Returns the seconds per training step with Adam and a minimal loss, in PyTorch's faster memory format."""

    def run_steps(layout: torch.memory_format) -> Iterator[float]:
        network = torch_port.TorchNetwork(zoo.build(name)).to(memory_format=layout)  # type: ignore[call-overload]
        optimizer = torch.optim.Adam(network.parameters(), fused=True)
        for batch in _build_monai_loader(cube_directory):
            optimizer.zero_grad()
            loss = torch.nn.functional.softplus(network(batch.contiguous(memory_format=layout))).mean()
            loss.backward()
            optimizer.step()
            yield loss.item()

    return min(
        timing.time_batches(run_steps(layout), 8) for layout in (torch.contiguous_format, torch.channels_last_3d)
    )


def time_torchio_patch_loading(cube_directory: Path) -> float:
    warp = torchio.RandomAffine(0.2, (180, 0, 0), 2.5, default_pad_value=0, p=0.5)
    pipeline = [warp, torchio.CropOrPad(48), torchio.RandomFlip((0, 1, 2)), torchio.RandomNoise(p=0.3)]
    return timing.time_batches(_build_cube_loader(cube_directory, transforms.Compose(torchio.Compose(pipeline))), 10)
