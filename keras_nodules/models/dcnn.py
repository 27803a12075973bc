"""The two stages of Masood et al. (2020): a multi-region proposal network, and the 3DDCNN."""

import dataclasses

import keras
from keras import KerasTensor

from keras_nodules import zoo
from keras_nodules.errors import UsageError
from keras_nodules.layers import (
    DetectionMap,
    Features,
    HUWindow,
    Levels,
    MedianSlices,
    MergeViews,
    PositionSensitivePooling,
)
from keras_nodules.layers.projection import VIEW_AXES
from keras_nodules.models.blocks import MaxPooling, apply_bottleneck, apply_conv, build_patch_input, scale_channels
from keras_nodules.zoo import recipes
from keras_nodules.zoo.recipes import Augmentation, Fit, Recipe, Rescore, Stage

_IN_PLANE_KERNEL = (1, 3, 3)
_ANCHORS_BY_LEVEL = (2, 3, 2)  # The smallest anchors are on the finest level.
_BLOCK_COUNTS = {26: (2, 2, 2, 2), 50: (3, 4, 6, 3), 101: (3, 4, 23, 3), 152: (3, 8, 36, 3)}
_BIN_COUNT = 3

_CLASSIFIER_FIT = Fit(
    learning_rate=(0, 0), negatives={"listed": 0.5, "hard": 0.5}, augmentation=Augmentation(swap=1, shift=1, degrade=0)
)


def _build_paper_recipe(fit: Fit, *mining_stages: Stage) -> Recipe:
    """Returns Adam for 300 epochs over the nodules, at a learning rate of 0.001 that halves every 30 epochs."""
    fits = [
        dataclasses.replace(fit, epochs=30, by_positives=True, learning_rate=(1e-3 / 2**index,) * 2)
        for index in range(10)
    ]
    return Recipe(
        [stage for period in fits for stage in (*mining_stages, period)][len(mining_stages) :], optimizer="adam"
    )


@zoo.register(
    task="detection",
    about="VGG-16 proposals in three views",
    short=recipes.build_detector_recipe({40: 1000}, width=0.125),
    paper=_build_paper_recipe(dataclasses.replace(recipes.LARGE_CROP_FIT, batch_size=32)),
)
def mrpn(*, width: float = 1.0, include_top: bool = True) -> keras.Model:
    """Builds the multi-region proposal network: one shared VGG-16 on the slices of three views.

    Args:
        width: The multiplier of the channel counts.
        include_top: Whether to include the detection head. Without it, the model returns feature maps.

    Returns:
        A model from a volume in HU, whose sides are multiples of 16, to a map with seven anchors per 4 mm cell.
    """
    volume = keras.Input((None, None, None, 1), name="volume")
    voxels, backbone = HUWindow(name="window")(volume), _build_vgg16(width)
    views = []
    for index, axes in enumerate(VIEW_AXES):
        transposed = keras.layers.Permute((*(axis + 1 for axis in axes), 4), name=f"view{index}")(voxels)
        views.append(backbone(MedianSlices(name=f"view{index}_slices")(transposed)))
    views = Features(name="trunk")(views)
    if not include_top:
        return keras.Model(volume, views, name="mrpn")
    heads = _build_proposal_heads(backbone.output)
    merged = MergeViews(dtype="float32", name="map")([output for levels in views for output in heads(levels)])
    layout = DetectionMap(cell=4, stride=16, halo=144, anchors=(3, 5, 7, 10, 15, 23, 35), name="layout")
    return keras.Model(volume, layout(merged), name="mrpn")


def _build_vgg16(width: float) -> keras.Model:
    """Returns a model from slices to a feature pyramid of three levels, all at a quarter of the resolution."""
    x = slices = keras.Input((None, None, None, 3), name="slices")
    stages = []
    for stage, (conv_count, filters) in enumerate([(2, 64), (2, 128), (3, 256), (3, 512), (3, 512)], 1):
        if stage > 1:
            x = MaxPooling((1, 2, 2), name=f"pool{stage - 1}")(x)
        for index in range(1, conv_count + 1):
            x = apply_conv(x, scale_channels(filters, width), _IN_PLANE_KERNEL, name=f"conv{stage}_{index}")
        stages.append(x)

    def upsample_slices(x: KerasTensor, factor: int) -> KerasTensor:
        size = (1, factor, factor)
        return keras.layers.Conv3DTranspose(stages[2].shape[-1], size, size, name=f"deconv{factor}")(x)

    coarse = upsample_slices(stages[4], 4)
    middle = keras.layers.Add(name="middle")([upsample_slices(stages[3], 2), coarse])
    return keras.Model(slices, [keras.layers.Add(name="fine")([stages[2], middle]), middle, coarse], name="vgg16")


def _build_proposal_heads(levels: list[KerasTensor]) -> keras.Model:
    """Returns a model from the pyramid's levels to 14 class channels and 28 box channels."""
    inputs = [keras.Input(level.shape[1:]) for level in levels]
    hidden_features = [
        apply_conv(x, x.shape[-1], _IN_PLANE_KERNEL, name=f"rpn{index}") for index, x in enumerate(inputs)
    ]
    outputs = []
    for name, initial_bias in [("classes", [0, -3.0]), ("boxes", [0.0] * 4)]:
        level_outputs = []
        for index, (x, anchor_count) in enumerate(zip(hidden_features, _ANCHORS_BY_LEVEL, strict=True)):
            initializers = {
                "kernel_initializer": "zeros",
                "bias_initializer": keras.initializers.Constant(initial_bias * anchor_count),
            }
            level_outputs.append(
                keras.layers.Conv3D(len(initial_bias) * anchor_count, 1, name=f"rpn{index}_{name}", **initializers)(x)
            )
        outputs.append(keras.layers.Concatenate(name=name)(level_outputs))
    return keras.Model(inputs, outputs, name="proposals")


@zoo.register(
    name="3ddcnn",
    task="levels",
    about="ResNet with position-sensitive votes",
    short=recipes.build_reducer_recipe(1200, width=0.125),
    paper=_build_paper_recipe(_CLASSIFIER_FIT, Rescore()),
)
def dcnn3d(*, width: float = 1.0, include_top: bool = True, depth: int = 101) -> keras.Model:
    """Builds the zoo's `3ddcnn`: a 3D ResNet with position-sensitive score maps.

    Args:
        width: The multiplier of the channel counts.
        include_top: Whether to include the classification head. Without it, the model returns features.
        depth: The ResNet's depth: 26, 50, 101 or 152.

    Returns:
        A model from (n, 48, 48, 48, 1) HU to (n, 1) nodule probabilities. `models.named_outputs` also gives its
        `classes`, `malignancy` and `box`.

    Raises:
        UsageError: `depth` is not one of those values.
    """
    if depth not in _BLOCK_COUNTS:
        raise UsageError(f"depth must be one of {list(_BLOCK_COUNTS)}; received {depth}")
    patch = build_patch_input()
    x = apply_conv(HUWindow(high=1000, name="window")(patch), scale_channels(64, width), 4, 2, name="stem")
    x = MaxPooling(2, name="stem_pool")(x)
    # Only one stage has a stride, so that the score maps keep two cells for each bin.
    for stage, (block_count, filters) in enumerate(zip(_BLOCK_COUNTS[depth], (64, 128, 256, 512), strict=True), 1):
        for block in range(1, block_count + 1):
            stride = 2 if (stage, block) == (2, 1) else 1
            inner_filters = scale_channels(filters, width)
            x = apply_bottleneck(x, inner_filters, 4 * inner_filters, stride, name=f"stage{stage}_block{block}")
    x = Features(pooled=True, name="trunk")(x)
    if not include_top:
        return keras.Model(patch, keras.layers.GlobalAveragePooling3D(name="features")(x), name="3ddcnn")
    # One layer for classes and box, because a Keras model keeps only the layers that its output depends on.
    maps = keras.layers.Conv3D(_BIN_COUNT**3 * (6 + 4), 1, kernel_initializer="zeros", name="score_maps")(x)
    votes = PositionSensitivePooling(_BIN_COUNT, dtype="float32", name="votes")(maps)
    return keras.Model(patch, Levels(dtype="float32", name="levels")(votes)[0], name="3ddcnn")
