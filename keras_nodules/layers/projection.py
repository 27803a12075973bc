"""Layers that apply a 2D detector to a volume: extract slices, and merge three views' proposals into a 3D map."""

import keras
from keras import KerasTensor, ops

# For the axial, coronal and sagittal view, the order of (z, y, x) that puts its slices on the first axis.
VIEW_AXES = ((0, 1, 2), (1, 0, 2), (2, 0, 1))


@keras.saving.register_keras_serializable("keras_nodules")
class MedianSlices(keras.layers.Layer):
    """Returns one slice per 4 voxels of the first axis, whose channels are the medians of three 4-voxel slabs.

    The slabs are 2 voxels apart. A median keeps a nodule that fills most of a slab, and suppresses a thin vessel.
    """

    def compute_output_shape(self, input_shape: tuple[int | None, ...]) -> tuple[int | None, ...]:
        return input_shape[0], input_shape[1] and input_shape[1] // 4, *input_shape[2:4], 3

    def call(self, volume: KerasTensor) -> KerasTensor:
        padded = ops.pad(volume, [(0, 0), (2, 2), (0, 0), (0, 0), (0, 0)])
        planes = [padded[:, start : start - 7 or None : 4] for start in range(8)]
        lows, highs = (list(map(reduce, planes[::2], planes[1::2])) for reduce in (ops.minimum, ops.maximum))
        median_sums = [ops.maximum(lows[n], lows[n + 1]) + ops.minimum(highs[n], highs[n + 1]) for n in range(3)]
        return ops.concatenate(median_sums, axis=-1) / 2


@keras.saving.register_keras_serializable("keras_nodules")
class MergeViews(keras.layers.Layer):
    """Merges the three views' 2D proposals into a map for `Peaks`.

    Takes the class logits and then the boxes of each view in `VIEW_AXES`, in that view's axis order. An anchor has two
    class logits, and a box of two offsets and two log sizes. Logits and sizes are averaged over the three views, and
    each offset over the two views that contain its axis. This suppresses vessels, which are round in at most one view.
    """

    def compute_output_shape(self, input_shape: list[tuple[int | None, ...]]) -> tuple[int | None, ...]:
        return *input_shape[0][:-1], 5 * (input_shape[0][-1] or 0) // 2

    def call(self, inputs: list[KerasTensor]) -> KerasTensor:
        sums = [0.0] * 5
        for order, classes, boxes in zip(VIEW_AXES, inputs[::2], inputs[1::2], strict=True):
            inverse_order = (0, *(1 + order.index(axis) for axis in range(3)), 4)
            classes, boxes = ops.transpose(classes, inverse_order), ops.transpose(boxes, inverse_order)
            sums[0] += (classes[..., 1::2] - classes[..., ::2]) / 3
            sums[1 + order[1]] += boxes[..., ::4] / 2
            sums[1 + order[2]] += boxes[..., 1::4] / 2
            sums[4] += (boxes[..., 2::4] + boxes[..., 3::4]) / 6
        return ops.reshape(ops.stack(sums, axis=-1), (*ops.shape(inputs[0])[:4], 5 * inputs[0].shape[-1] // 2))
