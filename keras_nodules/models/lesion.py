"""`lesion_net`: a U-Net that segments lungs, large lesions and opacities."""

import keras

from keras_nodules import zoo
from keras_nodules.layers import Features, HUWindow, SegmentationMap
from keras_nodules.models.blocks import apply_conv, merge_residual, scale_channels
from keras_nodules.zoo import recipes

_STAGE_CHANNELS = (16, 32, 48, 64)


@zoo.register(task="lesions", about="Our U-Net for lungs, large lesions and opacities", short=recipes.LESION_RECIPE)
def lesion_net(*, width: float = 1.0, include_top: bool = True) -> keras.Model:
    """Builds a U-Net of four stages that each begin with stride 2, so that its deepest features see a whole chest.

    Args:
        width: The multiplier of the channel counts.
        include_top: False ends the network at its features, on a 6 mm grid.

    Returns:
        A model from HU at 3 mm, of shape (n, z, y, x, 1) with sides that are multiples of 16, to each voxel's
        probabilities of background, lung, lesion and opacity.
    """
    volume = keras.Input((None, None, None, 1), name="volume")
    # The narrow window separates a tumour from mediastinal fat and from enhanced vessels.
    windows = [HUWindow(name="window")(volume), HUWindow(-160, 240, name="soft_tissue_window")(volume)]
    x, stage_outputs = keras.layers.Concatenate(name="windows")(windows), []
    for index, channel_count in enumerate(scale_channels(count, width) for count in _STAGE_CHANNELS):
        x = apply_conv(x, channel_count, 3 if index else 4, 2, name=f"down{index}")
        for block_index in range(min(index, 2)):
            name = f"stage{index}_block{block_index}"
            x = merge_residual(x, apply_conv(x, channel_count, name=name, relu=False, gain=0.5), name=name)
        stage_outputs.append(x)
    for index, skip in reversed(list(enumerate(stage_outputs[:-1]))):
        x = keras.layers.Conv3DTranspose(skip.shape[-1], 2, 2, use_bias=False, name=f"up{index}")(x)
        x = apply_conv(keras.layers.Add(name=f"up{index}_add")([x, skip]), skip.shape[-1], name=f"up{index}_mix")
    x = Features(name="backbone")(x)
    if include_top:
        prior = keras.initializers.Constant([1.0, 0.0, -3.0, -3.0])
        options = {"kernel_initializer": "zeros", "bias_initializer": prior, "dtype": "float32"}
        x = keras.layers.Conv3DTranspose(len(recipes.LESION_CLASSES), 2, 2, name="logits", **options)(x)
        x = SegmentationMap(dtype="float32", name="classes")(keras.layers.Softmax(dtype="float32", name="softmax")(x))
    return keras.Model(volume, x, name="lesion_net")
