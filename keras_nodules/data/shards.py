"""A set of shards, and the labelled points in it."""

import dataclasses
import hashlib
import logging
import math
import zlib
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Self

import numpy as np

from keras_nodules import tables
from keras_nodules.data import tfrecord
from keras_nodules.data.tfrecord import Shard
from keras_nodules.errors import InputError, UsageError
from keras_nodules.storage import AnyPath, PathLike, resolve_path

CLEARANCE_MM = 4.0  # The minimum distance between a negative and a finding's surface.

_log = logging.getLogger(__name__)

Points = np.ndarray  # Rows of shard index, x, y, z.


@dataclasses.dataclass(frozen=True)
class Shards:
    """The headers of a set of shards. Opening them decodes no voxels.

    Attributes:
        scans: The header of each shard.
        hu_step: The coarsest HU step in the whole data set, to which every patch is quantized.
        name: The directories, for messages.

    Example:
        >>> shards = data.Shards.open("shards").select([0, 2], training=True)
        >>> nodule_count = len(shards.get_nodule_points())
    """

    scans: Sequence[Shard]
    hu_step: int
    name: str

    @classmethod
    def open(cls, directories: PathLike | Sequence[PathLike]) -> Self:
        """Reads the shard headers of one or more directories.

        Args:
            directories: Output directories of `prepare`, as paths or URLs.

        Returns:
            The shards, sorted by file name.

        Raises:
            InputError: A directory has no shards, a scan is in two directories, or a shard is damaged.
        """
        directories = directories if isinstance(directories, list | tuple) else [directories]  # type: ignore[list-item]
        paths_by_name: dict[str, AnyPath] = {}
        for directory in directories:
            paths: list[AnyPath] = list(resolve_path(directory).glob("[!.]*.tfrecord"))
            if not paths:
                raise InputError(directory, "no shards in this directory; write them with `keras-nodules prepare`")
            for path in paths:
                if paths_by_name.setdefault(path.name, path) != path:
                    raise InputError(path, f"the same scan is also in {paths_by_name[path.name].parent}")
        headers = tfrecord.read_headers([paths_by_name[name] for name in sorted(paths_by_name)])
        return cls(headers, max(shard.hu_step for shard in headers), ", ".join(map(str, directories)))

    def __iter__(self) -> Iterator[Shard]:
        return iter(self.scans)

    def __len__(self) -> int:
        return len(self.scans)

    @property
    def subsets(self) -> list[int]:
        """The subsets that have a shard, in ascending order."""
        return sorted({shard.subset for shard in self})

    @property
    def digest(self) -> str:
        """The SHA-256 of the scan ids, their subsets and their labels."""
        digest = hashlib.sha256()
        for shard in self:
            digest.update(f"{shard.id} {shard.subset}{'' if shard.fully_read else ' partly read'}".encode())
            for table in (shard.nodules, shard.excluded, shard.candidates, shard.blocks, *shard.labels.values()):
                digest.update(table.tobytes())
        return digest.hexdigest()

    def select(self, subsets: Collection[int] | None, *, training: bool = False) -> Self:
        """Selects shards by subset.

        Args:
            subsets: The subsets to select. None selects all.
            training: Drop each scan whose patient or series also occurs in another subset, to prevent leakage.

        Returns:
            The selected shards.

        Raises:
            UsageError: None of `subsets` exists.
            InputError: With `training`, every selected scan was dropped.
        """
        if subsets is None:
            return self
        if not set(subsets) & set(self.subsets) and (subsets or training):
            raise UsageError(f"{self.name}: subsets must include one of {self.subsets}; received {list(subsets)}")
        selected = [shard for shard in self if shard.subset in subsets]
        if training:
            held_out_ids = {key for shard in self if shard.subset not in subsets for key in _get_group_ids(shard)}
            dropped = [shard for shard in selected if held_out_ids & _get_group_ids(shard)]
            for shard in dropped:
                _log.warning("%s is dropped from training: its patient has a held-out scan", shard.id)
            selected = [shard for shard in selected if shard not in dropped]
            if not selected:
                cause = f"no training scans remain in subsets {list(subsets)}: each patient also has a held-out scan"
                raise InputError(self.name, cause)
        return dataclasses.replace(self, scans=selected)

    def split_by_patient(self, fraction: float, *, seed: int = 0) -> tuple[Self, Self]:
        """Splits the shards at random, with all scans of a patient in one part.

        Args:
            fraction: The fraction of the patients in the second part, rounded up.
            seed: The random seed.

        Returns:
            The first and the second part.
        """
        patients = np.random.default_rng(seed).permutation(sorted({shard.patient for shard in self}))
        second_patients = set(patients[: math.ceil(fraction * len(patients))])
        first_part = [shard for shard in self if shard.patient not in second_patients]
        second_part = [shard for shard in self if shard.patient in second_patients]
        return dataclasses.replace(self, scans=first_part), dataclasses.replace(self, scans=second_part)

    def collect_points(self, get_positions: Callable[[Shard], np.ndarray]) -> Points:
        """Concatenates positions from every shard.

        Args:
            get_positions: Returns, for one shard, rows that start with x, y, z.

        Returns:
            Rows of shard index, x, y, z.
        """
        rows = [np.insert(get_positions(shard)[:, :3], 0, index, axis=1) for index, shard in enumerate(self)]
        return np.concatenate([np.empty((0, 4)), *rows])

    def get_nodule_points(self) -> Points:
        """Returns the centres of all nodules."""
        return self.collect_points(lambda shard: shard.nodules)

    def get_candidate_points(self, label: int) -> Points:
        """Returns the candidates whose class is `label`."""
        return self.collect_points(lambda shard: shard.candidates[shard.candidates[:, 3] == label])

    def get_rated_points(self, *, malignant: bool) -> Points:
        """Returns the nodules rated above 3 if `malignant`, else those below 3. Unrated nodules are in neither."""
        sign = 1 if malignant else -1
        return self.collect_points(lambda shard: shard.nodules[sign * (shard.get_ratings()[:, 0] - 3) > 0])

    def sample_background_points(self, per_scan: int, *, per_crop: int = 2, seed: int = 0) -> Points:
        """Samples negatives from the fully read scans.

        Args:
            per_scan: The number of points drawn in the lungs of each whole scan, before filtering.
            per_crop: The maximum number of points in the central half of each crop.
            seed: The random seed, which is combined with each scan's id.

        Returns:
            Points that satisfy `is_safe_negative`.
        """

        def sample_positions(shard: Shard) -> np.ndarray:
            if not shard.fully_read:
                return np.empty((0, 3))
            rng = np.random.default_rng([seed, zlib.crc32(shard.id.encode())])
            if shard.lungs is None:
                positions = shard.get_grid().to_world(rng.uniform(0.25, 0.75, (32 * per_crop, 3)) * shard.get_shape())
                return positions[is_safe_negative(shard, positions)][:per_crop]
            cells = rng.choice(np.argwhere(shard.lungs.mask), per_scan)
            positions = shard.lungs.grid.to_world(cells + rng.uniform(-0.5, 0.5, cells.shape))
            is_inside, _ = shard.get_grid().find_nearest_voxels(positions, tuple(shard.get_shape()))
            return positions[is_inside & is_safe_negative(shard, positions)]

        return self.collect_points(sample_positions)


def is_safe_negative(shard: Shard, positions: np.ndarray) -> np.ndarray:
    """Tests which positions can be negatives.

    Args:
        shard: The scan's header.
        positions: Rows of x, y, z.

    Returns:
        For each position, whether it is in a reviewed region and far enough from every finding that augmentation
        cannot shift it onto one.
    """
    findings = add_clearance(np.concatenate([shard.nodules, shard.excluded]))
    is_reviewed = tables.match_hits(positions, shard.get_reviewed_regions()) >= 0
    return is_reviewed & (tables.match_hits(positions, findings) < 0)


def add_clearance(findings: np.ndarray) -> np.ndarray:
    """Returns `findings`, rows of x, y, z, diameter, with each radius enlarged by `CLEARANCE_MM`."""
    return findings + np.array([0, 0, 0, 2 * CLEARANCE_MM])


def group_by_shard(points: Points) -> Iterator[tuple[int, np.ndarray]]:
    """Returns an iterator over each shard index in `points`, with the indices of its rows."""
    order = np.argsort(points[:, 0], kind="stable")
    shard_indices, starts = np.unique(points[order, 0].astype(int), return_index=True)
    return zip(shard_indices.tolist(), np.split(order, starts[1:]), strict=False)


def _get_group_ids(shard: Shard) -> set[str]:
    return {shard.patient, shard.series}
