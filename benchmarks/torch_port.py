"""Converts a Keras network to native PyTorch modules, so that a peer can train the same layers."""

import operator
from collections.abc import Callable
from typing import Any

import keras
import torch
from torch import nn
from torch.nn import functional


class TorchNetwork(nn.Module):
    """A PyTorch equivalent of `network` with newly initialized weights. Its input is (n, 1, z, y, x)."""

    def __init__(self, network: keras.Model) -> None:
        super().__init__()
        self.input_name = network.input.name
        self.steps: list[Any] = [
            (
                _convert_layer(layer),
                *([tensor.name for tensor in keras.tree.flatten(tensors)] for tensors in (layer.input, layer.output)),
            )
            for layer in network.layers[1:]
        ]
        self.trainable_modules = nn.ModuleList(step for step, _, _ in self.steps if isinstance(step, nn.Module))

    def forward(self, patches: torch.Tensor) -> torch.Tensor:
        tensors_by_name = {self.input_name: patches}
        for step, inputs, outputs in self.steps:
            tensors_by_name[outputs[0]] = output = step(*(tensors_by_name[name] for name in inputs))
        return output


class _AttentionGate(nn.Module):
    def __init__(self, input_channels: int, gating_channels: int, filters: int) -> None:
        super().__init__()
        self.w_x, self.w_g = nn.Conv3d(input_channels, filters, 1, bias=False), nn.Conv3d(gating_channels, filters, 1)
        self.psi = nn.Conv3d(filters, 1, 1)

    def forward(self, x: torch.Tensor, g: torch.Tensor) -> torch.Tensor:
        return x * self.psi((self.w_x(x) + functional.interpolate(self.w_g(g), x.shape[2:])).relu()).sigmoid()


def _convert_layer(layer: Any) -> Callable[..., torch.Tensor]:
    channels = [tensor.shape[-1] for tensor in keras.tree.flatten(layer.input)]
    factories: dict[str, Callable[[], Any]] = {
        "Conv3D": lambda: nn.Conv3d(channels[0], layer.filters, layer.kernel_size, layer.strides, bias=layer.use_bias),
        "BatchNormalization": lambda: nn.BatchNorm3d(channels[0]),
        "Dense": lambda: nn.Sequential(
            nn.Linear(channels[0], layer.units), nn.ReLU() if layer.units > 1 else nn.Identity()
        ),
        "Dropout": lambda: nn.Dropout(layer.rate),
        "ReLU": lambda: nn.ReLU(inplace=True),
        "Add": lambda: operator.add,
        "Concatenate": lambda: lambda *parts: torch.cat(parts, 1),
        "ZeroPadding3D": lambda: nn.ConstantPad3d(layer.padding[0][0], 0),
        "Cropping3D": lambda: nn.ConstantPad3d(-layer.cropping[0][0], 0),
        "GlobalAveragePooling3D": lambda: lambda x: x.mean((2, 3, 4)),
        "GlobalMaxPooling3D": lambda: lambda x: x.amax((2, 3, 4)),
        "HUWindow": lambda: lambda x: ((x - layer.low) / (layer.high - layer.low)).clip(0, 1),
        "AttentionGate": lambda: _AttentionGate(channels[0], channels[1], layer.filters),
        "Features": nn.Identity,
        "DetectionMap": nn.Identity,
    }
    return factories[type(layer).__name__]()
