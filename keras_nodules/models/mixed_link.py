"""The CMixNet networks of Nasrullah et al. (2019). `fixed=True` gives their dual-path ablation."""

import dataclasses
import functools
import math
from collections.abc import Sequence

import keras
from keras import KerasTensor

from keras_nodules import tables, zoo
from keras_nodules.layers import (
    BoostedTrees,
    DetectionMap,
    Features,
    GroupedConv3D,
    HUWindow,
    Measures,
    MixedLink,
    Opinion,
    Traits,
)
from keras_nodules.models.blocks import (
    MaxPooling,
    apply_batch_norm,
    apply_detection_head,
    apply_probability_head,
    build_classifier,
    build_patch_input,
    crop_centre,
    pad_input,
    scale_channels,
)
from keras_nodules.models.measurement import nodule_meter
from keras_nodules.zoo import introspection, recipes
from keras_nodules.zoo.recipes import Fit, Recipe, Trees

GROWTH = 8
CARDINALITY = 32
MEASUREMENT_NAMES = ("diameter_mm", "density_hu", "core_mm", "types")


def _build_paper_recipe(fit: Fit, epochs: int) -> Recipe:
    """Returns SGD at a learning rate of 0.01 for two thirds of the epochs, then at 0.001 and 0.0001."""
    schedule = [(100, 1e-2), (30, 1e-3), (20, 1e-4)]
    fits = [
        dataclasses.replace(fit, epochs=round(epochs * period / 150), learning_rate=(rate, rate))
        for period, rate in schedule
    ]
    return Recipe(fits, optimizer="sgd", weight_decay=1e-4)


_SHORT_RECIPE = dataclasses.replace(recipes.MALIGNANCY_RECIPE, model_args={"width": 0.5})
_CHARACTERISTICS_RECIPE = dataclasses.replace(
    _SHORT_RECIPE,
    stages=[dataclasses.replace(fit, steps=1600) for fit in _SHORT_RECIPE.stages if isinstance(fit, Fit)],
    model_args={"width": 0.5, "traits": True},
)
_PAPER_RECIPE = _build_paper_recipe(
    Fit(learning_rate=(0, 0), augmentation=dataclasses.replace(recipes.FLIP_AUGMENTATION, shift=2)), 1000
)


@zoo.register(
    task="detection",
    about="Mixed-link encoder-decoder with anchors",
    short=recipes.build_detector_recipe({32: 1800, 40: 800}, width=1 / 3, cardinality=2, dropout=0.0),
    paper=_build_paper_recipe(recipes.LARGE_CROP_FIT, 150),
)
def cmixnet_detector(
    *,
    width: float = 1.0,
    include_top: bool = True,
    fixed: bool = False,
    cardinality: int = CARDINALITY,
    dropout: float = 0.5,
) -> keras.Model:
    """Builds the encoder-decoder of the paper's Table 3.

    A narrow detector converges faster with a smaller `cardinality` and without `dropout`.

    Args:
        width: The multiplier of the channel counts.
        include_top: Whether to include the detection head. Without it, the model returns feature maps.
        fixed: Whether the inner link has a fixed position, which gives the paper's dual-path ablation.
        cardinality: The maximum number of groups of a convolution.
        dropout: The dropout rate before the head.

    Returns:
        A model from a volume in HU, whose sides are multiples of 16, to a map with three anchors per 4 mm cell.
    """
    volume = keras.Input((None, None, None, 1), name="volume")
    x = _apply_grouped_conv(HUWindow(name="window")(volume), scale_channels(24, width), 3, name="stem")
    apply_block = functools.partial(
        mixed_link_block, growth=scale_channels(GROWTH, width), fixed=fixed, cardinality=cardinality
    )

    def apply_stage(x: KerasTensor, index: int, filters: int, stride: int) -> KerasTensor:
        filters = scale_channels(filters, width)
        return apply_block(
            apply_block(x, filters, stride=stride, project=True, name=f"stage{index}_1"),
            filters,
            name=f"stage{index}_2",
        )

    skips = []
    for index, filters in enumerate((24, 48, 72, 96), 1):
        x = apply_stage(x, index, filters, 2)
        skips.append(x)
    for index, filters, skip in [(5, 128, skips[2]), (6, 224, skips[1])]:
        x = keras.layers.Concatenate(name=f"up{index}_join")([_apply_transition_up(x, name=f"up{index}"), skip])
        x = apply_stage(x, index, filters, 1)
    x = keras.layers.Dropout(dropout, name="dropout")(_apply_preactivation(x, name="last"))
    x = Features(name="trunk")(keras.layers.Conv3D(scale_channels(64, width), 1, activation="relu", name="head")(x))
    layout = DetectionMap(cell=4, stride=16, halo=96, anchors=(5, 10, 20), name="layout")
    return keras.Model(volume, apply_detection_head(x, layout) if include_top else x, name="cmixnet_detector")


@zoo.register(
    task="malignancy",
    about="Mixed-link network of 30 blocks",
    short=_SHORT_RECIPE,
    paper=_PAPER_RECIPE,
)
def cmixnet(*, width: float = 1.0, include_top: bool = True, fixed: bool = False, traits: bool = False) -> keras.Model:
    """Builds the malignancy classifier: two convolutions and 30 mixed-link blocks on the central 32 voxels.

    Args:
        width: The multiplier of the channel counts.
        include_top: Whether to include the classification head. Without it, the model returns features.
        fixed: Whether the inner link has a fixed position, which gives the paper's dual-path ablation.
        traits: Whether to also predict `tables.LIDC_CHARACTERISTICS`, as further inputs of the last layer. The paper
            does not.

    Returns:
        A model from (n, 48, 48, 48, 1) HU to (n, 1) malignancy scores.
    """
    patch = build_patch_input()
    x = HUWindow(high=1000, name="window")(crop_centre(patch, 32, name="crop"))
    x = _apply_grouped_conv(x, scale_channels(24, width), 3, 2, name="stem1")
    x = _apply_grouped_conv(_apply_preactivation(x, name="stem1"), scale_channels(32, width), 3, 2, name="stem2")
    for stage, (block_count, filters) in enumerate([(3, 24), (4, 48), (20, 72), (3, 96)], 1):
        filters = scale_channels(filters, width)
        if stage > 2:
            x = _apply_transition_down(x, filters, name=f"down{stage}")
        for block in range(1, block_count + 1):
            name, needs_projection = f"stage{stage}_{block}", x.shape[-1] < filters
            x = mixed_link_block(
                x, filters, scale_channels(GROWTH, width), fixed=fixed, project=needs_projection, name=name
            )
    x = keras.layers.GlobalAveragePooling3D(name="features")(_apply_preactivation(x, name="last"))
    if not (traits and include_top):
        return build_classifier(patch, x, name="cmixnet", include_top=include_top)
    x = Features(name="trunk")(x)
    unit_ratings = keras.layers.Dense(len(tables.LIDC_CHARACTERISTICS), "sigmoid", dtype="float32", name="shares")(x)
    rating_ranges = [max_rating - 1 for max_rating in tables.LIDC_CHARACTERISTICS.values()]
    characteristics = keras.layers.Rescaling(rating_ranges, 1, dtype="float32", name="scales")(unit_ratings)
    characteristics = Traits(dtype="float32", name="traits")(characteristics)
    return keras.Model(
        patch, apply_probability_head(keras.layers.Concatenate(name="reasons")([x, characteristics])), name="cmixnet"
    )


@zoo.register(
    task="malignancy",
    about="XGBoost on CMixNet and measurements",
    members=("cmixnet", "nodule_meter"),
    short=dataclasses.replace(_CHARACTERISTICS_RECIPE, trees=Trees(rounds=(100, 120))),
    paper=dataclasses.replace(_PAPER_RECIPE, trees=Trees()),
)
def cmixnet_gbm(
    *,
    width: float = 1.0,
    include_top: bool = True,
    members: Sequence[keras.Model] | None = None,
    booster: str | None = None,
    clinical: Sequence[str] = (),
) -> keras.Model:
    """Builds boosted trees on the measurements of `nodule_meter` and the outputs and features of `cmixnet`.

    Args:
        width: The multiplier of the channel counts.
        include_top: Whether to include the trees. Without them, the model returns their input features.
        members: Those two networks, `cmixnet` first. Their weights are shared.
        booster: An XGBoost model as JSON. Without it, the head is an untrained logistic regression.
        clinical: The names of clinical features that the trees also take, as a second input with NaN if missing.

    Returns:
        A model from (n, 48, 48, 48, 1) HU, and any clinical features, to (n, 1) malignancy scores.
    """
    network, measurement_model = members or (cmixnet(width=width), nodule_meter(width=width))
    inputs = [build_patch_input(), *[keras.Input((len(clinical),), name="clinical")] * bool(clinical)]
    metadata = introspection.get_network_metadata(network)
    feature_model = keras.Model(
        network.input, [network.output, *metadata.outputs.values(), metadata.features], name=network.name
    )
    score, *characteristics, pooled_features = feature_model(inputs[0])
    classifier_outputs = [score, *map(Traits(dtype="float32", name="traits"), characteristics), pooled_features]
    measurements = measurement_model(inputs[0])
    measurements = Measures(MEASUREMENT_NAMES, name="measures")([measurements[name] for name in MEASUREMENT_NAMES])
    classifier_features = Opinion(name="opinion")(
        keras.layers.Concatenate(dtype="float32", name="deep")(classifier_outputs)
    )
    columns = [*measurements, *inputs[1:], classifier_features]
    x = Features(name="trunk")(keras.layers.Concatenate(dtype="float32", name="features")(columns))
    if include_top:
        x = (
            BoostedTrees(booster, name="probability")(x)
            if booster
            else apply_probability_head(apply_batch_norm(x, name="scale"))
        )
    return keras.Model(inputs if clinical else inputs[0], x, name="cmixnet_gbm")


def mixed_link_block(
    x: KerasTensor,
    filters: int,
    growth: int = GROWTH,
    *,
    name: str,
    fixed: bool = False,
    cardinality: int = CARDINALITY,
    stride: int = 1,
    project: bool = False,
) -> KerasTensor:
    """Applies a pre-activated, grouped bottleneck whose output is partly added to `x` and partly concatenated.

    Args:
        x: The input features.
        filters: The number of channels of the bottleneck.
        growth: The number of concatenated channels.
        name: The prefix of the layer names.
        fixed: Whether the inner link has a fixed position, which gives the paper's dual-path ablation.
        cardinality: The maximum number of groups of the convolution.
        stride: The stride. Above 1, it requires `project`.
        project: Whether `x` is first projected to `filters + growth` channels.

    Returns:
        The output features.
    """
    y = _apply_preactivation(x, name=f"{name}_1")
    if project:
        x = _apply_grouped_conv(y, filters + growth, 1, stride, name=f"{name}_0")
    y = _apply_preactivation(_apply_grouped_conv(y, filters, 1, name=f"{name}_1"), name=f"{name}_2")
    y = _apply_preactivation(
        _apply_grouped_conv(y, filters, 3, stride, math.gcd(filters, cardinality), name=f"{name}_2"), name=f"{name}_3"
    )
    return MixedLink(growth, fixed, name=f"{name}_link")(
        [x, _apply_grouped_conv(y, filters + growth, 1, name=f"{name}_3")]
    )


def _apply_transition_down(x: KerasTensor, filters: int, *, name: str) -> KerasTensor:
    x = keras.layers.Dropout(0.1, name=f"{name}_dropout")(
        _apply_grouped_conv(_apply_preactivation(x, name=name), filters, 1, name=name)
    )
    return MaxPooling(2, name=f"{name}_pool")(x)


def _apply_transition_up(x: KerasTensor, *, name: str) -> KerasTensor:
    return keras.layers.Conv3DTranspose(x.shape[-1], 2, 2, use_bias=False, name=name)(
        _apply_preactivation(x, name=name)
    )


def _apply_preactivation(x: KerasTensor, *, name: str) -> KerasTensor:
    return keras.layers.ReLU(name=f"{name}_relu")(apply_batch_norm(x, name=name))


def _apply_grouped_conv(
    x: KerasTensor, filters: int, kernel: int, stride: int = 1, groups: int = 1, *, name: str
) -> KerasTensor:
    layer = GroupedConv3D(filters, kernel, stride, groups=groups, use_bias=False, name=f"{name}_conv")
    return layer(pad_input(x, kernel, stride, name=name))
