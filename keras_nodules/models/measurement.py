"""`nodule_meter`, the default measurement model."""

import keras

from keras_nodules import zoo
from keras_nodules.layers import Densitometry, Features, HUWindow, MaskDiameter
from keras_nodules.models.blocks import apply_conv, build_patch_input, crop_centre, scale_channels
from keras_nodules.zoo import recipes

MASK_SIZE = 40
TYPE_COUNT = 4


@zoo.register(
    task="measurement", about="Our U-Net for a nodule's size, density and type", short=recipes.MEASUREMENT_RECIPE
)
def nodule_meter(*, width: float = 1.0, include_top: bool = True) -> keras.Model:
    """Builds a small U-Net that segments and measures the nodule at the centre of a patch.

    Args:
        width: The multiplier of the channel counts.
        include_top: Whether to include the decoder and the heads. Without them, the model returns features.

    Returns:
        A model from (n, 48, 48, 48, 1) HU to a dict: `diameter_mm`, `volume_mm3`, `density_hu` and `core_mm` as (n, 1);
        `types`, a probability for each of `clinical.TYPES`; and `mask`, logits for the central 40 voxels.
    """
    patch = build_patch_input()
    voxels = crop_centre(patch, MASK_SIZE, name="crop")
    # Up to 1000 HU, to distinguish calcification from contrast-enhanced vessels.
    windows = [HUWindow(name="window")(voxels), HUWindow(100, 1000, name="dense_window")(voxels)]
    x = fine = apply_conv(
        keras.layers.Concatenate(name="windows")(windows), scale_channels(16, width), 4, 2, name="stem"
    )
    x = middle = apply_conv(
        apply_conv(x, scale_channels(32, width), 3, 2, name="down1"), scale_channels(32, width), name="middle"
    )
    x = deepest = apply_conv(
        apply_conv(x, scale_channels(48, width), 3, 2, name="down2"), scale_channels(48, width), name="deepest"
    )
    features = keras.layers.GlobalAveragePooling3D(name="features")(crop_centre(deepest, 3, name="deepest_centre"))
    features = Features(name="trunk")(features)
    if not include_top:
        return keras.Model(patch, features, name="nodule_meter")
    for index, skip in enumerate((middle, fine), 1):
        x = keras.layers.Conv3DTranspose(skip.shape[-1], 2, 2, use_bias=False, name=f"up{index}")(x)
        x = apply_conv(keras.layers.Add(name=f"up{index}_add")([x, skip]), skip.shape[-1], name=f"up{index}_mix")
    background_bias = keras.initializers.Constant(-5)
    mask = keras.layers.Conv3DTranspose(1, 2, 2, bias_initializer=background_bias, dtype="float32", name="mask")(x)
    correction = keras.layers.Dense(1, kernel_initializer="zeros", dtype="float32", name="correction")(features)
    diameter = MaskDiameter(dtype="float32", name="diameter")([mask, correction])
    volume, density, solid_diameter = Densitometry(dtype="float32", name="densitometry")([voxels, mask, diameter])
    types = keras.layers.Dense(TYPE_COUNT, "softmax", dtype="float32", name="types")(features)
    measurements = {"diameter_mm": diameter, "volume_mm3": volume, "density_hu": density, "core_mm": solid_diameter}
    return keras.Model(patch, measurements | {"types": types, "mask": mask}, name="nodule_meter")
