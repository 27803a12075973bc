"""A plain 3D CNN, the baseline for false-positive reduction."""

import keras

from keras_nodules import zoo
from keras_nodules.layers import HUWindow
from keras_nodules.models.blocks import MaxPooling, build_classifier, build_patch_input, crop_centre, scale_channels
from keras_nodules.zoo import recipes
from keras_nodules.zoo.recipes import Fit, Recipe


@zoo.register(
    task="candidates",
    about="Three convolutions and two dense layers",
    short=recipes.build_reducer_recipe(1500),
    paper=Recipe(
        [Fit(epochs=10, learning_rate=(1e-3, 1e-3), augmentation=recipes.FLIP_AUGMENTATION)], optimizer="adam"
    ),
)
def baseline_cnn(*, width: float = 1.0, include_top: bool = True) -> keras.Model:
    """Builds three convolutions of 32, 16 and 16 filters on the central 32 voxels, then two dense layers of 64 units.

    Args:
        width: The multiplier of the channel counts.
        include_top: Whether to include the classification head. Without it, the model returns features.

    Returns:
        A model from (n, 48, 48, 48, 1) HU to (n, 1) nodule probabilities.
    """
    patch = build_patch_input()
    x = HUWindow(name="window")(crop_centre(patch, 32, name="crop"))
    for index, filters in enumerate((32, 16, 16), 1):
        x = keras.layers.Conv3D(scale_channels(filters, width), 3, kernel_initializer="he_normal", name=f"conv{index}")(
            x
        )
        # ReLU after pooling gives the same result for an eighth of the computation.
        x = MaxPooling(2, padding="same", name=f"pool{index}")(x)
        x = keras.layers.ReLU(name=f"relu{index}")(x)
    x = keras.layers.Flatten(name="features")(x)
    return build_classifier(patch, x, *[scale_channels(64, width)] * 2, name="baseline_cnn", include_top=include_top)
