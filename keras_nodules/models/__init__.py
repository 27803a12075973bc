"""Builders of untrained networks, as in `keras.applications`. All take raw Hounsfield units at 1 mm: (n, z, y, x, 1).

Patch models take a 48-voxel cube and return (n, 1) probabilities or, with `include_top=False`, features.
`width` scales the number of channels.

Example:
    >>> backbone = models.mp_acnn3(width=0.25, include_top=False)
"""

# ruff: noqa: F401 - importing a family's module registers its builders.
from keras_nodules import backend  # Must be imported before Keras.
from keras_nodules.models.baseline import baseline_cnn
from keras_nodules.models.cacnn import cacnnid
from keras_nodules.models.dcnn import dcnn3d, mrpn
from keras_nodules.models.detector import nodule_net
from keras_nodules.models.fp_reducer import nodule_sieve
from keras_nodules.models.lesion import lesion_net
from keras_nodules.models.measurement import nodule_meter
from keras_nodules.models.mixed_link import cmixnet, cmixnet_detector, cmixnet_gbm
from keras_nodules.models.mp_acnn import mp_acnn1, mp_acnn2, mp_acnn3, mp_afnet
from keras_nodules.zoo.introspection import named_outputs
