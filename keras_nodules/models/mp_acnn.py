"""The multi-patch attention networks of Vipparla, Chilukuri and Kande (2021).

Each has a path for the central 16, 32 and 48 voxels. `patches=[32]` gives the paper's single-patch ablation
(SP-ACNN), and `attention=False` its networks without gates (MP-CNN, SP-CNN).
"""

import dataclasses
from collections.abc import Callable, Sequence

import keras
from keras import KerasTensor

from keras_nodules import zoo
from keras_nodules.errors import UsageError
from keras_nodules.layers import AttentionGate, HUWindow, MajorityMean
from keras_nodules.models.blocks import (
    AveragePooling,
    MaxPooling,
    apply_bottleneck,
    apply_conv,
    build_classifier,
    build_patch_input,
    crop_centre,
    scale_channels,
)
from keras_nodules.zoo import introspection, recipes
from keras_nodules.zoo.recipes import Fit, Recipe

PATCH_SIZES = (16, 32, 48)
_ROUND_FIT = Fit(
    epochs=3,
    learning_rate=(1e-3, 1e-3),
    batch_size=64,
    augmentation=dataclasses.replace(recipes.FLIP_AUGMENTATION, swap=1, shift=1),
)
_PAPER_RECIPE = Recipe(_ROUND_FIT.split_rounds(12), optimizer="sgd")

# Maps (voxels, stride to a grid of side 16, width, name) to mid-level features, deepest features and a feature vector.
_PathFunction = Callable[[KerasTensor, int, float, str], tuple[KerasTensor, KerasTensor, KerasTensor]]


@zoo.register(
    task="candidates",
    about="Multi-patch attention network with plain paths",
    short=recipes.build_reducer_recipe(1200, width=0.25),
    paper=_PAPER_RECIPE,
)
def mp_acnn1(
    *, width: float = 1.0, include_top: bool = True, patches: Sequence[int] = PATCH_SIZES, attention: bool = True
) -> keras.Model:
    """Builds MP-ACNN1, with four wide convolutions per path.

    Args:
        width: The multiplier of the channel counts.
        include_top: Whether to include the classification head. Without it, the model returns features.
        patches: The sides of the paths' central crops: one or more of 16, 32 and 48.
        attention: Whether each path has an attention gate.

    Returns:
        A model from (n, 48, 48, 48, 1) HU to (n, 1) nodule probabilities.

    Raises:
        UsageError: `patches` is empty, or has another or a repeated value.
    """
    return _build_multi_path_model("mp_acnn1", _apply_plain_path, 128, 512, width, include_top, patches, attention)


@zoo.register(
    task="candidates",
    about="Multi-patch attention network with residual paths",
    short=recipes.build_reducer_recipe(1800),
    paper=_PAPER_RECIPE,
)
def mp_acnn2(
    *, width: float = 1.0, include_top: bool = True, patches: Sequence[int] = PATCH_SIZES, attention: bool = True
) -> keras.Model:
    """Builds MP-ACNN2, with 16 bottleneck residual blocks per path.

    Args:
        width: The multiplier of the channel counts.
        include_top: Whether to include the classification head. Without it, the model returns features.
        patches: The sides of the paths' central crops: one or more of 16, 32 and 48.
        attention: Whether each path has an attention gate.

    Returns:
        A model from (n, 48, 48, 48, 1) HU to (n, 1) nodule probabilities.

    Raises:
        UsageError: `patches` is empty, or has another or a repeated value.
    """
    return _build_multi_path_model("mp_acnn2", _apply_residual_path, 64, 256, width, include_top, patches, attention)


@zoo.register(
    task="candidates",
    about="Multi-patch attention network with dense paths",
    short=recipes.build_reducer_recipe(1500),
    paper=_PAPER_RECIPE,
)
def mp_acnn3(
    *, width: float = 1.0, include_top: bool = True, patches: Sequence[int] = PATCH_SIZES, attention: bool = True
) -> keras.Model:
    """Builds MP-ACNN3, with three dense blocks per path.

    Args:
        width: The multiplier of the channel counts.
        include_top: Whether to include the classification head. Without it, the model returns features.
        patches: The sides of the paths' central crops: one or more of 16, 32 and 48.
        attention: Whether each path has an attention gate.

    Returns:
        A model from (n, 48, 48, 48, 1) HU to (n, 1) nodule probabilities.

    Raises:
        UsageError: `patches` is empty, or has another or a repeated value.
    """
    return _build_multi_path_model("mp_acnn3", _apply_dense_path, 192, 136, width, include_top, patches, attention)


@zoo.register(
    task="candidates",
    about="Majority vote of the three MP-ACNNs",
    members=("mp_acnn1", "mp_acnn2", "mp_acnn3"),
    short=Recipe([]),
    paper=Recipe([], member_recipe="paper"),
)
def mp_afnet(
    *, width: float = 1.0, include_top: bool = True, members: Sequence[keras.Model] | None = None
) -> keras.Model:
    """Builds MP-AFNet: a majority vote of the three MP-ACNNs, then the mean probability of the majority.

    Args:
        width: The multiplier of the channel counts.
        include_top: Whether to include the vote. Without it, the model returns the members' concatenated features.
        members: The networks to fuse, whose weights are shared. The default is three untrained MP-ACNNs.

    Returns:
        A model from (n, 48, 48, 48, 1) HU to (n, 1) nodule probabilities.
    """
    members = members or [builder(width=width) for builder in (mp_acnn1, mp_acnn2, mp_acnn3)]
    members = members if include_top else list(map(introspection.get_backbone, members))
    patch = build_patch_input()
    fusion_layer = (
        MajorityMean(dtype="float32", name="vote") if include_top else keras.layers.Concatenate(name="features")
    )
    return keras.Model(patch, fusion_layer([member(patch) for member in members]), name="mp_afnet")


def _build_multi_path_model(
    name: str,
    apply_path: _PathFunction,
    gate_filters: int,
    units: int,
    width: float,
    include_top: bool,
    patches: Sequence[int],
    attention: bool,
) -> keras.Model:
    if not patches or not set(patches) <= set(PATCH_SIZES) or len(set(patches)) < len(patches):
        raise UsageError(f"patches must be one or more of {list(PATCH_SIZES)}; received {list(patches)}")
    patch = build_patch_input()
    voxels = HUWindow(name="window")(patch)
    vectors = []
    for size in patches:
        middle, deepest, vector = apply_path(
            crop_centre(voxels, size, name=f"p{size}_crop"), size // 16, width, f"p{size}"
        )
        vectors.append(vector)
        if attention:
            gated, _ = AttentionGate(scale_channels(gate_filters, width), shown=size == 32, name=f"p{size}_gate")(
                [middle, deepest]
            )
            vectors.append(keras.layers.GlobalAveragePooling3D(name=f"p{size}_attended")(gated))
    x = keras.layers.Concatenate(name="features")(vectors)
    return build_classifier(patch, x, scale_channels(units, width), name=name, include_top=include_top)


def _apply_plain_path(
    x: KerasTensor, stride: int, width: float, name: str
) -> tuple[KerasTensor, KerasTensor, KerasTensor]:
    x = AveragePooling((2, 1, 1), name=f"{name}_average")(x)
    x = apply_conv(x, scale_channels(64, width), 3, stride, name=f"{name}_1")
    x = apply_conv(x, scale_channels(128, width), 3, (1, 2, 2), name=f"{name}_2")
    middle = apply_conv(x, scale_channels(256, width), name=f"{name}_3")
    deepest = apply_conv(middle, scale_channels(512, width), 3, 2, name=f"{name}_4")
    x = MaxPooling(2, 1, "same", name=f"{name}_pool")(deepest)
    if extra_filters := {2: 512, 3: 64}.get(stride):
        x = keras.layers.Conv3D(scale_channels(extra_filters, width), 2, activation="relu", name=f"{name}_5")(x)
    return middle, deepest, keras.layers.Flatten(name=f"{name}_vector")(x)


def _apply_residual_path(
    x: KerasTensor, stride: int, width: float, name: str
) -> tuple[KerasTensor, KerasTensor, KerasTensor]:
    x = apply_conv(x, scale_channels(16, width), 3, stride, name=f"{name}_stem")
    stages = []
    for stage, (blocks, inner_filters, outer_filters, stage_stride) in enumerate(
        [(3, 16, 32, 2), (4, 48, 128, 2), (6, 64, 256, 2), (3, 80, 256, 1)], 1
    ):
        inner_filters, outer_filters = scale_channels(inner_filters, width), scale_channels(outer_filters, width)
        for block in range(1, blocks + 1):
            block_stride, kernel = stage_stride if block == 1 else 1, 3 if stage == 1 else 1
            x = apply_bottleneck(
                x,
                inner_filters,
                outer_filters,
                block_stride,
                shortcut_kernel=kernel,
                name=f"{name}_stage{stage}_block{block}",
            )
        stages.append(x)
    return stages[0], x, keras.layers.GlobalMaxPooling3D(name=f"{name}_vector")(x)


def _apply_dense_path(
    x: KerasTensor, stride: int, width: float, name: str
) -> tuple[KerasTensor, KerasTensor, KerasTensor]:
    x = apply_conv(x, scale_channels(16, width), 3, stride, name=f"{name}_stem")
    x = MaxPooling(2, name=f"{name}_pool")(x)
    blocks: list[KerasTensor] = []
    for block in (1, 2, 3):
        if blocks:
            x = apply_conv(x, scale_channels(56, width), 1, name=f"{name}_transition{block - 1}")
            x = AveragePooling(2, name=f"{name}_transition{block - 1}_pool")(x)
        for layer in range(1, 6):
            prefix = f"{name}_block{block}_{layer}"
            x = keras.layers.Concatenate(name=f"{prefix}_join")(
                [x, apply_conv(x, scale_channels(8, width), name=prefix)]
            )
        blocks.append(x)
    return blocks[0], x, keras.layers.GlobalAveragePooling3D(name=f"{name}_vector")(x)
