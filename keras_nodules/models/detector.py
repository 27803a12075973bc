"""`nodule_net`, the default detector."""

import dataclasses

import keras

from keras_nodules import zoo
from keras_nodules.layers import DetectionMap, Features, HUWindow
from keras_nodules.models.blocks import apply_conv, apply_detection_head, apply_unpadded_block, scale_channels
from keras_nodules.zoo import recipes
from keras_nodules.zoo.recipes import Propose, Recipe

_FIT = dataclasses.replace(
    recipes.DETECTION_FIT, augmentation=dataclasses.replace(recipes.SCANNER_AUGMENTATION, shift=5.5, plant=0.1)
)
_STAGES = _FIT.interleave_mining(Propose(per_scan=300, per_crop=1), [400, 1000, 1600, 2000, 2000, 2000, 2000])


@zoo.register(
    task="detection", about="Our fully convolutional detector", short=Recipe(_STAGES, weight_decay=0.1, warm_up=50)
)
def nodule_net(*, width: float = 1.0, include_top: bool = True) -> keras.Model:
    """Builds a fully convolutional detector.

    No convolution is padded, so the map omits 18 voxels at each face, and each cell has a receptive field of 40 mm. A
    padded network that is trained on crops learns absolute position, and scores whole scans differently. Every
    convolution is dense, with 16 channels or more, which oneDNN runs near the CPU's peak throughput.

    Args:
        width: The multiplier of the channel counts.
        include_top: Whether to include the detection head. Without it, the model returns feature maps.

    Returns:
        A model from a volume in HU to a map of 4 mm cells, which `layers.Peaks` decodes.
    """
    volume = keras.Input((None, None, None, 1), name="volume")
    x = apply_conv(HUWindow(name="window")(volume), scale_channels(16, width), 4, 2, name="stem", padded=False)
    x = apply_conv(x, scale_channels(32, width), 3, 2, name="down", padded=False)
    for index, filters in enumerate((32, 48, 48, 64), 1):
        x = apply_unpadded_block(x, scale_channels(filters, width), name=f"block{index}")
    x = Features(name="trunk")(apply_conv(x, scale_channels(96, width), 1, name="head"))
    layout = DetectionMap(cell=4, stride=4, halo=36, margin=18, name="layout")
    return keras.Model(volume, apply_detection_head(x, layout, log_size=0.5) if include_top else x, name="nodule_net")
