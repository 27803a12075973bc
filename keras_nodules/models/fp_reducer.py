"""`nodule_sieve`, the default false-positive reduction model."""

import keras
from keras import KerasTensor

from keras_nodules import zoo
from keras_nodules.layers import AttentionGate, HUWindow
from keras_nodules.models.blocks import (
    apply_conv,
    apply_unpadded_block,
    build_classifier,
    build_patch_input,
    crop_centre,
    scale_channels,
)
from keras_nodules.zoo import recipes


@zoo.register(task="candidates", about="Our residual network at two scales", short=recipes.build_reducer_recipe(7200))
def nodule_sieve(*, width: float = 1.0, include_top: bool = True) -> keras.Model:
    """Builds two short residual paths: the central 26 mm in cells of 2 mm, and the whole patch in cells of 4 mm.

    Like `nodule_net`, it has only dense, unpadded convolutions, which are the fastest on a CPU and allow long training.

    Args:
        width: The multiplier of the channel counts.
        include_top: Whether to include the classification head. Without it, the model returns features.

    Returns:
        A model from (n, 48, 48, 48, 1) HU to (n, 1) nodule probabilities.
    """
    patch = build_patch_input()
    voxels = HUWindow(name="window")(patch)
    fine_features, coarse_features = (
        _apply_path(crop_centre(voxels, 26, name="crop"), 2, width, "close"),
        _apply_path(voxels, 4, width, "wide"),
    )
    x = apply_conv(
        keras.layers.Concatenate(name="paths")([fine_features[1], coarse_features[1]]),
        scale_channels(96, width),
        name="joint",
        padded=False,
    )
    gated, _ = AttentionGate(scale_channels(16, width), shown=True, name="p32_gate")([coarse_features[0], x])
    vectors = [keras.layers.GlobalAveragePooling3D(name=name)(y) for name, y in [("vector", x), ("attended", gated)]]
    x = keras.layers.Concatenate(name="features")(vectors)
    return build_classifier(patch, x, name="nodule_sieve", include_top=include_top)


def _apply_path(x: KerasTensor, cell_size: int, width: float, name: str) -> tuple[KerasTensor, KerasTensor]:
    """Returns the features of the central 8x8x8 cells, and their downsampling to 4x4x4."""
    x = apply_conv(x, scale_channels(32, width), 4, cell_size, name=f"{name}_stem", padded=False)
    for index, filters in enumerate((32, 48), 1):
        x = apply_unpadded_block(x, scale_channels(filters, width), name=f"{name}_block{index}")
    return x, apply_conv(x, scale_channels(64, width), 2, 2, name=f"{name}_down", padded=False)
