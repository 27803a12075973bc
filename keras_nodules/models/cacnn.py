"""CACNNID: the central attention network."""

import keras
from keras import KerasTensor

from keras_nodules import zoo
from keras_nodules.layers import CenterResidual, CentralPooling, HUWindow
from keras_nodules.models.blocks import (
    apply_conv,
    build_classifier,
    build_patch_input,
    crop_centre,
    merge_residual,
    scale_channels,
)
from keras_nodules.zoo import recipes
from keras_nodules.zoo.recipes import ConfidentLearning, DensityFilter, Fit, Recipe

_SCREENING_FIT = Fit(
    epochs=1, learning_rate=(1e-3, 0), batch_size=8, part=(0, 12), augmentation=recipes.FLIP_AUGMENTATION
)
_COSINE_CYCLE_FIT = Fit(
    epochs=8, learning_rate=(0.1, 0), cosine=True, batch_size=8, mixup=0.1, augmentation=recipes.FLIP_AUGMENTATION
)


@zoo.register(
    task="candidates",
    about="ResNet-18 with central attention",
    short=recipes.build_reducer_recipe(900, width=0.25),
    paper=Recipe([DensityFilter(), _SCREENING_FIT, ConfidentLearning(), *[_COSINE_CYCLE_FIT] * 5], optimizer="adam"),
)
def cacnnid(*, width: float = 1.0, include_top: bool = True) -> keras.Model:
    """Builds a 3D ResNet-18 with central pooling, and centre residual blocks on the feature maps of side 12.

    Args:
        width: The multiplier of the channel counts.
        include_top: Whether to include the classification head. Without it, the model returns features.

    Returns:
        A model from (n, 48, 48, 48, 1) HU to (n, 1) nodule probabilities.
    """
    patch = build_patch_input()
    voxels = HUWindow(name="window")(patch)
    x = apply_conv(voxels, scale_channels(64, width), 7, 2, name="stem")
    x = keras.layers.Add(name="stem_centre")([x, crop_centre(voxels, 24, name="crop")])
    x = CentralPooling(name="central_pooling")(x)
    for stage, filters in enumerate((64, 128, 256, 512), 1):
        for block in (1, 2):
            x = _apply_basic_block(
                x, scale_channels(filters, width), 2 if stage > 1 and block == 1 else 1, f"stage{stage}_block{block}"
            )
    x = keras.layers.GlobalAveragePooling3D(name="features")(x)
    return build_classifier(patch, x, name="cacnnid", include_top=include_top)


def _apply_basic_block(x: KerasTensor, filters: int, stride: int, name: str) -> KerasTensor:
    shortcut = CenterResidual(name=f"{name}_centre")(x) if x.shape[1] == 12 else x
    if stride > 1:
        shortcut = apply_conv(shortcut, filters, 1, stride, name=f"{name}_0", relu=False)
    x = apply_conv(x, filters, 3, stride, name=f"{name}_1")
    return merge_residual(shortcut, apply_conv(x, filters, name=f"{name}_2", relu=False), name=name)
