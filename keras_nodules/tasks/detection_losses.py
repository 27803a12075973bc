"""The losses of a detection map, with and without anchors."""

import tensorflow as tf

from keras_nodules import layers, zoo
from keras_nodules.tasks.base import Tensors, compute_smooth_l1


class _CellGeometry:
    """The geometry of a map's cells relative to a batch's findings.

    The axes are sample, cell and finding. Unused finding rows get a large distance.

    Attributes:
        valid: The cells whose centre is neither padding nor unreviewed.
        can_be_negative: The valid cells that are not on an excluded finding.
    """

    def __init__(self, targets: Tensors, maps: tf.Tensor, cell_size: int, margin: int = 0) -> None:
        centres = tf.reshape(layers.compute_cell_centres(maps, cell_size, margin), [-1, 1, 3])
        centre_slices = (
            slice(margin + cell_size // 2, side - margin, cell_size) for side in targets["valid"].shape[1:4]
        )
        self.valid = tf.reshape(targets["valid"][:, *centre_slices], [tf.shape(maps)[0], -1, 1])

        def compute_offsets(findings: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
            radii = findings[:, None, :, 3] / 2
            offsets = tf.where(radii[..., None] > 0, findings[:, None, :, :3] - centres, 1e4)
            return offsets, tf.norm(offsets, axis=-1), radii

        self.offsets, self.distances, self.radii = compute_offsets(targets["nodules"])
        _, excluded_distances, excluded_radii = compute_offsets(targets["excluded"])
        self.can_be_negative = self.valid & tf.reduce_all(excluded_distances >= excluded_radii + 2, -1, keepdims=True)

    def compute_box_losses(self, boxes: tf.Tensor, anchor_size: float) -> tf.Tensor:
        """Returns the smooth L1 loss between each cell's box and each nodule, relative to `anchor_size`."""
        size_losses = compute_smooth_l1(boxes[..., 4:] - tf.math.log(tf.maximum(2 * self.radii, 1) / anchor_size))
        offset_losses = compute_smooth_l1(boxes[:, :, None, 1:4] - self.offsets / anchor_size)
        return size_losses + tf.reduce_sum(offset_losses, axis=-1)

    def compute_ious(self, anchor_size: float) -> tf.Tensor:
        """Returns the IoU of each cell's cubic anchor with each nodule's bounding cube."""
        diameters = 2 * self.radii[..., None]
        overlaps = (anchor_size + diameters) / 2 - tf.abs(self.offsets)
        intersections = tf.reduce_prod(tf.clip_by_value(overlaps, 0, tf.minimum(diameters, anchor_size)), axis=-1)
        return intersections / (anchor_size**3 + diameters[..., 0] ** 3 - intersections)


def compute_heatmap_loss(targets: Tensors, maps: tf.Tensor, *, tiling: zoo.Tiling) -> tf.Tensor:
    """Computes cross-entropy at nodule centres, focal loss on negatives, and smooth L1 on offsets and diameters.

    Args:
        targets: The batch's `nodules`, `excluded` and `valid`.
        maps: The detector's output, with five channels per cell.
        tiling: The geometry of the map.

    Returns:
        The loss of each sample.
    """
    cell_size, cells = tiling.cell, _CellGeometry(targets, maps, tiling.cell, tiling.margin)
    maps = tf.reshape(maps, [tf.shape(maps)[0], -1, 5])
    logits = maps[..., :1]
    is_near = cells.distances < cells.radii + cell_size
    positive_radii = tf.clip_by_value(cells.radii / 2, 0.875 * cell_size, 1.25 * cell_size)
    is_positive = (cells.distances < positive_radii) & cells.valid
    negative_loss = _compute_negative_loss(logits, cells.can_be_negative & ~tf.reduce_any(is_near, -1, keepdims=True))
    # The maximum determines the detection. The mean makes it independent of the grid's offset.
    max_logits = tf.reduce_max(tf.where(is_positive, logits, -1e4), axis=1)
    peak_losses = tf.where(tf.reduce_any(is_positive, axis=1), tf.nn.softplus(-max_logits), 0.0)
    positive_losses = peak_losses + _average_over_cells(tf.nn.softplus(-logits), is_positive)
    # Any cell near a nodule can be the peak, so all of them regress its box.
    box_losses = _average_over_cells(cells.compute_box_losses(maps, cell_size), is_near & cells.valid)
    return negative_loss + tf.reduce_sum(0.5 * positive_losses + 0.3 * box_losses, axis=1)


def compute_anchor_loss(targets: Tensors, maps: tf.Tensor, *, tiling: zoo.Tiling) -> tf.Tensor:
    """Computes CMixNet's equation 8, with a focal loss.

    An anchor is positive if its IoU is above 0.5 or a nodule's highest, and negative if below 0.02 with every nodule.

    Args:
        targets: The batch's `nodules`, `excluded` and `valid`.
        maps: The detector's output, with five channels per anchor and cell.
        tiling: The geometry of the map, and its anchors.

    Returns:
        The loss of each sample.
    """
    anchors, cells = tiling.anchors, _CellGeometry(targets, maps, tiling.cell, tiling.margin)
    anchor_maps = tf.unstack(tf.reshape(maps, [tf.shape(maps)[0], -1, len(anchors), 5]), axis=2)
    # Below, the second axis enumerates every anchor of every cell.
    ious = tf.concat([cells.compute_ious(anchor_size) for anchor_size in anchors], 1)
    box_losses = tf.concat(list(map(cells.compute_box_losses, anchor_maps, anchors)), 1)
    logits = tf.concat(anchor_maps, 1)[..., :1]
    is_valid, can_be_negative = (tf.tile(mask, [1, len(anchors), 1]) for mask in (cells.valid, cells.can_be_negative))
    is_best = ious >= tf.reduce_max(ious, 1, keepdims=True) - 1e-6
    is_positive = ((ious > 0.5) | is_best) & (ious > 0) & is_valid
    is_negative = can_be_negative & tf.reduce_all((ious < 0.02) & ~is_positive, -1, keepdims=True)
    positive_losses = _average_over_cells(tf.nn.softplus(-logits) * tf.sigmoid(-logits), is_positive)
    nodule_losses = 0.5 * positive_losses + _average_over_cells(box_losses, is_positive)
    return 0.5 * _compute_negative_loss(logits, is_negative) + tf.reduce_sum(nodule_losses, axis=1)


def _compute_negative_loss(logits: tf.Tensor, is_negative: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(tf.where(is_negative, tf.nn.softplus(logits) * tf.sigmoid(logits), 0.0), axis=(1, 2))


def _average_over_cells(values: tf.Tensor, cell_mask: tf.Tensor) -> tf.Tensor:
    """Returns, for each nodule, the mean over its cells, or 0 if it has none."""
    weights = tf.cast(cell_mask, tf.float32)
    return tf.math.divide_no_nan(tf.reduce_sum(values * weights, axis=1), tf.reduce_sum(weights, axis=1))
