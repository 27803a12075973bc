"""The shard format: one TFRecord file per scan. docs/formats.md specifies it."""

import dataclasses
import functools
import json
import zlib
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from keras_nodules import ct, storage, tables
from keras_nodules.errors import InputError
from keras_nodules.storage import AnyPath

FORMAT_VERSION = 1
MAX_CROP_SIZE = 112  # In voxels. A scan with no longer side holds a nodule's surroundings, and no chest.
# Decorates functions that build a dataset. They need no AutoGraph conversion, which is slow and warns about lambdas.
do_not_convert = tf.autograph.experimental.do_not_convert
_REJECTED_DIAMETER_MM = 10.0  # Contains a cell of any detector's map, for any offset of the grid.
_ARRAY_FIELDS = ("nodules", "excluded", "candidates", "blocks")
_HEADER_FIELDS = ("id", "patient", "subset", "source_seriesuid", "hu_step", "fully_read")


@dataclasses.dataclass(frozen=True, eq=False)
class Shard:
    """The header of a shard: everything except its voxels. Positions are LPS millimetres.

    Attributes:
        path: The shard's file, as a local path or URL.
        id: The scan's id.
        patient: The patient's id.
        subset: The scan's subset.
        source_seriesuid: The UID of the series that the voxels are from, or "".
        hu_step: The quantization step of the scan's stored values.
        nodules: Rows of x, y, z, diameter.
        labels: The other columns of the annotations, with a value for each nodule.
        excluded: Rows of x, y, z, diameter.
        candidates: Rows of x, y, z, class.
        blocks: A row for each record of voxels: origin (x, y, z), shape (z, y, x). The last is the whole scan.
        lungs: The lung mask, or None for a crop.
        fully_read: Whether every nodule is listed. If not, only the candidates of class 0 are known negatives.
    """

    path: AnyPath
    id: str
    patient: str
    subset: int
    source_seriesuid: str
    hu_step: int
    nodules: np.ndarray
    labels: dict[str, np.ndarray]
    excluded: np.ndarray
    candidates: np.ndarray
    blocks: np.ndarray
    lungs: ct.Lungs | None
    fully_read: bool

    @functools.cached_property
    def local_path(self) -> str:
        """The path of the file or of its local copy, because TensorFlow cannot open URLs."""
        return str(storage.fetch_local_copy(self.path))

    @property
    def series(self) -> str:
        """The series that the voxels are from. For a crop it differs from `id`."""
        return self.source_seriesuid or self.id

    @property
    def is_whole_scan(self) -> bool:
        """Whether it is a chest and no crop, also if it was prepared without a lung mask."""
        return self.lungs is not None or bool(self.get_shape().max() > MAX_CROP_SIZE)

    def get_grid(self, block_index: int = -1) -> ct.Grid:
        """Returns the grid of the block `block_index`, by default that of the whole scan."""
        return ct.Grid(tuple(self.blocks[block_index, :3]))

    def get_shape(self, block_index: int = -1) -> np.ndarray:
        """Returns the (z, y, x) shape of the block `block_index`, by default that of the whole scan."""
        return self.blocks[block_index, 3:].astype(int)

    def get_ratings(self) -> np.ndarray:
        """Returns a row for each nodule: its malignancy, then `tables.LIDC_CHARACTERISTICS`, with NaN if missing.

        A `malignant` label overrides the malignancy rating, as 1 or 5.
        """
        malignant, malignancy, *characteristics = (
            self.labels.get(name, np.full(len(self.nodules), np.nan))
            for name in ("malignant", "malignancy", *tables.LIDC_CHARACTERISTICS)
        )
        return np.stack([np.where(np.isnan(malignant), malignancy, 1 + 4 * malignant), *characteristics], axis=1)

    def get_reviewed_regions(self) -> np.ndarray:
        """Returns the spheres within which every nodule is listed, as rows of x, y, z, diameter."""
        if self.fully_read:
            return np.array([[*self.get_grid().origin, np.inf]])
        negatives = self.candidates[self.candidates[:, 3] == 0, :3]
        return np.insert(negatives, 3, _REJECTED_DIAMETER_MM, axis=1)

    def read_scan(self) -> ct.Scan:
        """Decodes the last block.

        Returns:
            The whole stored scan.

        Raises:
            InputError: The shard is damaged.
        """
        try:
            voxels = _read_voxels(self.local_path, len(self.blocks) - 1).numpy()
        except tf.errors.OpError as error:
            raise build_corruption_error(self.path) from error
        return ct.Scan(voxels, self.get_grid(), self.id, str(self.path))


def build_corruption_error(path: object) -> InputError:
    """Returns the error for a damaged shard at or under `path`."""
    return InputError(path, "a shard is damaged; write it again with `keras-nodules prepare`")


def get_file_name(scan_id: str) -> str:
    """Returns the shard's file name: a hash, because `scan_id` is user input and may not be a valid file name."""
    return storage.hash_text(scan_id)[:24] + ".tfrecord"


def write_shard(shard: Shard, blocks: Sequence[tuple[np.ndarray, np.ndarray | None]]) -> None:
    """Writes a shard atomically to `shard.path`.

    Args:
        shard: The header, which is the first record.
        blocks: The voxels and the optional nodule mask of each row of `shard.blocks`.
    """
    header = {name: getattr(shard, name) for name in _HEADER_FIELDS} | {"format_version": FORMAT_VERSION}
    header["labels"] = list(shard.labels)
    arrays = {name: getattr(shard, name) for name in _ARRAY_FIELDS} | {"labels": list(shard.labels.values())}
    features = {name: np.asarray(values, "<f8").tobytes() for name, values in arrays.items()}
    if shard.lungs is not None:
        header["lungs"] = dataclasses.asdict(shard.lungs.grid) | {"shape": shard.lungs.mask.shape}
        features["lungs"] = _compress_array(shard.lungs.mask)
    with storage.write_atomically(shard.path) as temporary_path, tf.io.TFRecordWriter(str(temporary_path)) as writer:
        writer.write(_serialize_example(header=json.dumps(header).encode(), **features))
        for voxels, mask in blocks:
            # Separate planes of low and high bytes: the high bytes are nearly constant, and compress far better alone.
            byte_planes = np.moveaxis((voxels - ct.AIR).astype("<u2", order="C")[..., None].view(np.uint8), -1, 0)
            example = _serialize_example(
                shape=np.asarray(voxels.shape, "<i4").tobytes(),
                voxels=_compress_array(byte_planes),
                mask=b"" if mask is None else _compress_array(mask),
            )
            writer.write(example)


@do_not_convert
def read_headers(paths: Sequence[AnyPath]) -> list[Shard]:
    """Reads the first record of each shard.

    Args:
        paths: The shard files.

    Returns:
        The headers, in the order of `paths`.

    Raises:
        InputError: A shard is damaged, or has a newer format.
    """
    local_paths = tf.data.Dataset.from_tensor_slices([str(storage.fetch_local_copy(path)) for path in paths])
    # An empty file must yield a record too, or its path would be paired with the next file's header.
    empty_record = tf.data.Dataset.from_tensors(b"")
    records = local_paths.flat_map(lambda path: tf.data.TFRecordDataset(path).concatenate(empty_record).take(1))
    shards: list[Shard] = []
    try:
        for path, record in zip(paths, records.as_numpy_iterator(), strict=True):
            shards.append(_parse_header(path, record))
    except tf.errors.OpError as error:
        raise build_corruption_error(paths[len(shards)]) from error
    return shards


def read_block(path: tf.Tensor | str, block_index: tf.Tensor | int, *, with_mask: bool = False) -> dict[str, tf.Tensor]:
    """Decodes one block of a shard with TensorFlow operations.

    Args:
        path: The local path of the shard.
        block_index: The block's row in `Shard.blocks`.
        with_mask: Whether to decode the nodule mask too.

    Returns:
        The int16 `voxels` and, with `with_mask`, the uint8 `mask`, which is all zero if none was stored.
    """
    record = tf.data.TFRecordDataset(path).skip(tf.cast(block_index, tf.int64) + 1).take(1).get_single_element()
    bytes_feature = tf.io.FixedLenFeature([], tf.string)
    features = tf.io.parse_single_example(record, dict.fromkeys(("shape", "voxels", "mask"), bytes_feature))
    shape = tf.ensure_shape(tf.io.decode_raw(features["shape"], tf.int32), [3])
    byte_planes = tf.cast(tf.reshape(_decompress_bytes(features["voxels"]), [2, -1]), tf.int16)
    block = {"voxels": tf.reshape(byte_planes[0] + 256 * byte_planes[1] + ct.AIR, shape)}
    if with_mask:
        block["mask"] = tf.cond(
            features["mask"] == b"",
            lambda: tf.zeros(shape, tf.uint8),
            lambda: tf.reshape(_decompress_bytes(features["mask"]), shape),
        )
    return block


@tf.function(input_signature=[tf.TensorSpec([], tf.string), tf.TensorSpec([], tf.int32)], autograph=False)
def _read_voxels(path: tf.Tensor, block_index: tf.Tensor) -> tf.Tensor:
    return read_block(path, block_index)["voxels"]


def _parse_header(path: AnyPath, record: bytes) -> Shard:
    features = tf.train.Example.FromString(record).features.feature
    if "header" not in features:
        raise build_corruption_error(path)
    values = {name: feature.bytes_list.value[0] for name, feature in features.items()}
    header = {"fully_read": True} | json.loads(values["header"])
    storage.check_format_version(path, header["format_version"], FORMAT_VERSION)
    arrays = {
        name: np.frombuffer(values[name], "<f8").reshape(-1, 6 if name == "blocks" else 4) for name in _ARRAY_FIELDS
    }
    labels = np.frombuffer(values["labels"], "<f8").reshape(len(header["labels"]), len(arrays["nodules"]))
    lungs = None
    if lung_geometry := header.get("lungs"):
        mask = np.frombuffer(zlib.decompress(values["lungs"]), bool).reshape(lung_geometry.pop("shape"))
        lungs = ct.Lungs(mask, ct.Grid(**lung_geometry))
    fields: dict = {name: header[name] for name in _HEADER_FIELDS} | arrays
    return Shard(path, labels=dict(zip(header["labels"], labels, strict=True)), lungs=lungs, **fields)


def _compress_array(values: np.ndarray) -> bytes:
    # Noise has no repeated strings for a dictionary to match, so run-length encoding is both faster and smaller.
    compressor = zlib.compressobj(strategy=zlib.Z_RLE)
    return compressor.compress(values.tobytes()) + compressor.flush()


def _decompress_bytes(compressed: tf.Tensor) -> tf.Tensor:
    return tf.io.decode_raw(tf.io.decode_compressed(compressed, "ZLIB"), tf.uint8)


def _serialize_example(**features: bytes) -> bytes:
    example = tf.train.Example()
    for name, value in features.items():
        example.features.feature[name].bytes_list.value.append(value)
    return example.SerializeToString(deterministic=True)
