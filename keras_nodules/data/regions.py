"""Streams the voxels around points, and decodes each stored block once for all of its points."""

import collections

import numpy as np
import tensorflow as tf

from keras_nodules.data import tfrecord
from keras_nodules.data.shards import Points, Shards, add_clearance, group_by_shard
from keras_nodules.data.tfrecord import Shard

Region = dict[str, tf.Tensor]
"""The neighbourhood of a point.

Keys:
    voxels: The HU values around the point.
    mask: The nodule mask of those voxels, if requested.
    centre: The point's (z, y, x) index in `voxels`.
    row: The point's row in the input.
    nodules, excluded: Rows of z, y, x relative to the point, and diameter, nearest first.
    reviewed: Rows in the same format, of the spheres outside which there is no supervision. Present only if a shard
        is not fully read.
    ratings: The ratings of the nearest nodule.
"""

_CACHE_BYTES = 2**30  # Blocks that fit are decoded once, not once per epoch.
_INTERLEAVED_BLOCKS = 8
_SHUFFLE_BUFFER_SIZE = 256
_LARGE_BLOCK_VOXELS = 128**3
_MAX_BLOCK_OFFSET = 20  # Further from its centre, a small block has too few voxels around a point.
_VOLUME_KEYS = ("voxels", "mask")
_MAX_SPHERE_COUNTS = {"nodules": 16, "excluded": 48, "reviewed": 16}


def compute_extents(shards: Shards, points: Points) -> np.ndarray:
    """Computes the field of view around each point.

    Args:
        shards: The shards that `points` index.
        points: The points.

    Returns:
        An (n, 2, 3) array: the distance in voxels from each point to its scan's lower and upper faces.
    """
    extents = np.zeros((len(points), 2, 3), np.float32)
    for shard_index, rows in group_by_shard(points):
        shard = shards.scans[shard_index]
        lower_extents = shard.get_grid().to_index(points[rows, 1:]) + 0.5
        extents[rows] = np.stack([lower_extents, shard.get_shape() - lower_extents], axis=1)
    return extents


def stream_regions(
    shards: Shards, points: Points, *, radius: float, seed: int | None = None, with_masks: bool = False
) -> tf.data.Dataset:
    """Streams a `Region` for each point.

    Args:
        shards: The shards that `points` index.
        points: The centres of the regions.
        radius: Half the side of a region, in voxels. A region is smaller at the border of its block.
        seed: With a seed, the stream repeats indefinitely and is reshuffled each epoch. Without, it has one epoch.
        with_masks: Whether regions include the nodule mask.

    Returns:
        A dataset of regions.
    """
    blocks_by_size: dict[bool, list[dict]] = collections.defaultdict(list)
    for block in _group_by_block(shards, points):
        blocks_by_size[seed is not None and block["size"] > _LARGE_BLOCK_VOXELS].append(block)
    streams = [_stream_blocks(blocks, radius, seed, with_masks) for blocks in blocks_by_size.values()]
    if len(streams) == 1:
        return streams[0]
    # In a single stream, whole scans would occupy every interleave slot, and crops would arrive in bursts.
    point_counts = [sum(len(block["rows"]) for block in blocks) for blocks in blocks_by_size.values()]
    return interleave_by_weight(streams, point_counts)


def interleave_by_weight(streams: list[tf.data.Dataset], weights: list[float] | list[int]) -> tf.data.Dataset:
    """Interleaves infinite datasets deterministically.

    Args:
        streams: The datasets.
        weights: The relative frequency of each dataset.

    Returns:
        A dataset in which any run of consecutive elements is proportional to `weights`.
    """
    edges = tf.constant(np.cumsum(weights)[:-1] / np.sum(weights), tf.float64)
    golden_ratio = (5**0.5 - 1) / 2  # Its multiples modulo 1 are a low-discrepancy sequence.
    stream_indices = tf.data.Dataset.counter().map(
        lambda step: tf.math.count_nonzero(tf.cast(step, tf.float64) * golden_ratio % 1 >= edges)
    )
    return tf.data.Dataset.choose_from_datasets(streams, stream_indices)


def crop_region(region: Region, extents: tf.Tensor) -> Region:
    """Crops a region to a field of view.

    Args:
        region: The region.
        extents: The distances from its centre to the lower and upper faces, broadcastable to (2, 3).

    Returns:
        The region with cropped volumes and the corresponding `centre`.
    """
    edges = region["centre"] + 0.5 + extents * [[-1.0], [1.0]]
    start, stop = tf.unstack(tf.maximum(tf.cast(tf.round(edges), tf.int32), 0))
    box = tuple(slice(start[axis], stop[axis]) for axis in range(3))
    volumes = {name: region[name][box] for name in _VOLUME_KEYS if name in region}
    return region | volumes | {"centre": region["centre"] - tf.cast(start, tf.float32)}


def _get_nearest_ratings(shard: Shard, positions: np.ndarray) -> np.ndarray:
    ratings = shard.get_ratings()
    if not len(shard.nodules):
        return np.full((len(positions), ratings.shape[1]), np.nan)
    return ratings[np.linalg.norm(positions[:, None] - shard.nodules[:, :3], axis=-1).argmin(axis=1)]


def _get_spheres(shard: Shard) -> dict[str, np.ndarray]:
    # Detector cells around an accepted nodule regress its box, but are negatives only if the scan is fully read.
    neighbourhoods = add_clearance(shard.nodules[:0] if shard.fully_read else shard.nodules)
    return {
        "nodules": shard.nodules,
        "excluded": np.concatenate([shard.excluded, neighbourhoods]),
        "reviewed": np.concatenate([shard.get_reviewed_regions(), neighbourhoods]),
    }


def _group_by_block(shards: Shards, points: Points) -> list[dict]:
    """Groups the points by the smallest stored block that contains their regions."""
    blocks, all_fully_read = [], all(shard.fully_read for shard in shards)
    for shard_index, rows in group_by_shard(points):
        shard = shards.scans[shard_index]
        spheres = _get_spheres(shard)
        if all_fully_read:
            del spheres["reviewed"]
        block_indices = np.full(len(rows), len(shard.blocks) - 1)
        for index in range(len(shard.blocks) - 1):
            offsets = shard.get_grid(index).to_index(points[rows, 1:]) - shard.get_shape(index) / 2
            block_indices[np.abs(offsets).max(axis=1) < _MAX_BLOCK_OFFSET] = index
        for index in np.unique(block_indices).tolist():
            grid, block_rows = shard.get_grid(index), rows[block_indices == index]
            positions = points[block_rows, 1:]
            blocks.append(
                {"path": shard.local_path, "index": index, "size": shard.get_shape(index).prod(), "rows": block_rows}
                | {"centres": grid.to_index(positions), "ratings": _get_nearest_ratings(shard, positions)}
                | {name: np.c_[grid.to_index(table[:, :3]), table[:, 3]] for name, table in spheres.items()}
            )
    return blocks


def _stream_blocks(blocks: list[dict], radius: float, seed: int | None, with_masks: bool) -> tf.data.Dataset:
    columns = {name: [block[name] for block in blocks] for name in blocks[0]}
    table = {name: tf.constant(columns[name]) for name in ("path", "index")}
    for name in filter(columns.__contains__, ("rows", "centres", "ratings", *_MAX_SPHERE_COUNTS)):
        values = np.concatenate(columns[name]).astype(np.int32 if name == "rows" else np.float32)
        table[name] = tf.RaggedTensor.from_row_lengths(values, list(map(len, columns[name])), validate=False)

    def decode_block(block: dict[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        return block | tfrecord.read_block(block["path"], block["index"], with_mask=with_masks)

    def extract_regions(block: dict[str, tf.Tensor]) -> tf.data.Dataset:
        point_count = tf.size(block["rows"], tf.int64)
        point_indices = tf.data.Dataset.range(point_count)
        if seed is not None:
            point_indices = tf.data.Dataset.from_tensor_slices(tf.random.shuffle(tf.range(point_count), seed))
        return point_indices.map(lambda point_index: _extract_region(block, point_index, radius))

    block_dataset = tf.data.Dataset.from_tensor_slices(table)
    if seed is None:
        return block_dataset.map(decode_block, 2).flat_map(extract_regions)
    if 2 * sum(columns["size"]) <= _CACHE_BYTES:
        decoded_blocks = block_dataset.map(decode_block, 2).cache().shuffle(len(blocks), seed).repeat()
    else:
        decoded_blocks = block_dataset.shuffle(len(blocks), seed).repeat().map(decode_block, _INTERLEAVED_BLOCKS // 2)
    # One epoch at a time, so that no point repeats before every other point has occurred.
    return decoded_blocks.window(len(blocks)).flat_map(
        lambda epoch: (
            tf.data.Dataset.zip(epoch)
            .interleave(extract_regions, _INTERLEAVED_BLOCKS)
            .shuffle(_SHUFFLE_BUFFER_SIZE, seed)
        )
    )


def _extract_region(block: dict[str, tf.Tensor], point_index: tf.Tensor, radius: float) -> Region:
    centre = block["centres"][point_index]
    region = {name: block[name] for name in _VOLUME_KEYS if name in block}
    region |= {"centre": centre, "row": block["rows"][point_index], "ratings": block["ratings"][point_index]}
    for name in filter(block.__contains__, _MAX_SPHERE_COUNTS):
        max_count, spheres = _MAX_SPHERE_COUNTS[name], block[name] - tf.pad(centre, [[0, 1]])
        nearest = tf.gather(spheres, tf.argsort(tf.norm(spheres[:, :3], axis=1))[:max_count])
        padded = tf.pad(nearest, [[0, max_count - tf.shape(nearest)[0]], [0, 0]])
        region[name] = tf.ensure_shape(padded, [max_count, 4])
    return crop_region(region, tf.fill([2, 3], float(radius)))
