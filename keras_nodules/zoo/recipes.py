"""Training recipes as plain data: gradient stages, and stages that change the negatives of later stages.

Negatives come in three pools. `listed` holds the shards' candidates of class 0 (or random points, if there are none)
and the false positives that `Propose` adds from another model. `hard` is mined with the model being trained.
`background` holds random points.

Checkpoints and model cards store the class and field names of the stages and of `Augmentation`.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

PATCH_SIZE = 48  # The side, in voxels, of the cube that every patch model takes.
LESION_GRID_MM = 3  # The voxel size of a model for the task `lesions`.
LESION_STRIDE = 16  # The sides of its input are multiples of this.
LESION_CLASSES = ("background", "lung", "lesion", "opacity")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Augmentation:
    """The ranges of random augmentation, which `data.augmentation` applies. Each amount is sampled uniformly.

    Attributes:
        flip: Whether to mirror each axis, with probability 0.5.
        swap: Fraction of patches whose axes are randomly permuted.
        shift: Maximum translation along each axis, in mm.
        warp: Fraction of patches that are rotated and scaled. The others avoid interpolation blur.
        rotation: Maximum rotation about one of the three axes, in degrees.
        scale: Maximum factor of enlargement or reduction.
        degrade: Fraction of patches that get each of thicker slices, noise, low dose, sharpening and contrast.
        slice_mm: Maximum simulated slice thickness.
        noise: Maximum standard deviation of white noise, in HU.
        haze: Maximum density increase of air and lung in HU, as with a shallower inspiration. The maximum decrease is
            half of it. Water is unchanged.
        low_dose: Maximum standard deviation, in HU, of noise that is sampled on slices up to `slice_mm` apart. It is
            coarser than `noise`, and so resembles small nodules more.
        sharpen: Maximum in-plane edge enhancement. 0.25 doubles the highest spatial frequency.
        contrast: Maximum enhancement of blood and soft tissue, in HU. Lung is unchanged.
        cut: Fraction of patches whose scan is truncated 1 to 16 mm above or below their centre.
        plant: Fraction of negatives that become positives by copy-paste of a real nodule. An equal fraction gets a
            control patch without a nodule.
    """

    flip: bool = True
    swap: float = 0.5
    shift: float = 2.5
    warp: float = 0.5
    rotation: float = 180.0
    scale: float = 1.2
    degrade: float = 0.3
    slice_mm: float = 3.0
    noise: float = 50.0
    haze: float = 0.0
    low_dose: float = 0.0
    sharpen: float = 0.0
    contrast: float = 0.0
    cut: float = 0.0
    plant: float = 0.0

    def compute_radius(self, size: int) -> float:
        """Computes how far from its centre an augmented patch can sample.

        Args:
            size: Side of the patch, in voxels.

        Returns:
            The distance along an axis, in voxels.
        """
        return size / 2 * (math.sqrt(2) * self.scale if self.warp else 1) + self.shift + 1


@dataclasses.dataclass(frozen=True, kw_only=True)
class Fit:
    """A stage of gradient steps.

    Attributes:
        steps: Number of steps, unless `epochs` is given.
        epochs: Number of passes over the stage's listed negatives, with positives added up to their fraction.
        by_positives: Whether an epoch is a pass over the positives instead, with negatives added.
        learning_rate: The learning rate at the stage's start and end.
        cosine: Whether the learning rate follows a half cosine instead of a line.
        batch_size: Number of samples per step.
        size: Side of a detector's crops, in voxels.
        positives: Fraction of positives in a batch.
        negatives: Sampling weight of each pool of negatives.
        part: (i, n) selects the i-th of n disjoint partitions of the listed negatives.
        mixup: Balanced-MixUp's alpha, or 0 to disable it.
        graded: Whether the malignancy target is the readers' mean rating, instead of whether it is above 3.
        mosaic: Whether each detector sample is a mosaic of eight crops, with the loss only at the centre of each.
        augmentation: The ranges of random augmentation.
    """

    steps: int = 0
    epochs: int = 0
    by_positives: bool = False
    learning_rate: tuple[float, float]
    cosine: bool = False
    batch_size: int = 32
    size: int = PATCH_SIZE
    positives: float = 0.5
    negatives: Mapping[str, float] = dataclasses.field(default_factory=lambda: {"listed": 1.0})
    part: tuple[int, int] = (0, 1)
    mixup: float = 0.0
    graded: bool = False
    mosaic: bool = False
    augmentation: Augmentation = dataclasses.field(default_factory=Augmentation)

    def get_learning_rate(self, progress: float) -> float:
        """Returns the learning rate at `progress`, which runs from 0 at the stage's start to 1 at its end."""
        start, end = self.learning_rate
        return start + (end - start) * ((1 - math.cos(math.pi * progress)) / 2 if self.cosine else progress)

    def split_steps(self, step_counts: Sequence[int]) -> list[Self]:
        """Splits this stage into consecutive stages that share its learning rate schedule.

        Args:
            step_counts: Number of steps of each stage.

        Returns:
            One stage per entry of `step_counts`.
        """
        boundaries = itertools.accumulate(step_counts, initial=0)
        rates = [round(self.get_learning_rate(step / sum(step_counts)), 8) for step in boundaries]
        segments = zip(step_counts, itertools.pairwise(rates), strict=True)
        return [dataclasses.replace(self, steps=steps, learning_rate=rate_range) for steps, rate_range in segments]

    def interleave_mining(self, mining_stage: Stage, step_counts: Sequence[int]) -> list[Stage]:
        """Splits this stage as `split_steps` does, and inserts a mining stage between consecutive stages.

        Args:
            mining_stage: The stage to insert.
            step_counts: Number of steps of each gradient stage.

        Returns:
            The stages. The first and the last are gradient stages.
        """
        return [stage for fit in self.split_steps(step_counts) for stage in (mining_stage, fit)][1:]

    def split_rounds(self, round_count: int) -> list[Stage]:
        """Repeats this stage for iterative balanced training.

        Args:
            round_count: Number of disjoint partitions of the listed negatives.

        Returns:
            One stage per partition.
        """
        return [dataclasses.replace(self, part=(index, round_count)) for index in range(round_count)]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Propose:
    """A stage that adds a detector's false positives in the training scans to the negatives.

    Attributes:
        detector: A zoo name or a model directory, whose false positives join the `listed` pool. None mines with the
            detector being trained, into the `hard` pool.
        per_scan: Number of top-scoring false positives to take from each whole scan.
        per_crop: Mean number to take per crop. They are ranked over all crops together.
    """

    detector: str | None = None
    per_scan: int = 100
    per_crop: float = 0.5


@dataclasses.dataclass(frozen=True, kw_only=True)
class Rescore:
    """A stage of hard-negative mining for a patch model.

    Attributes:
        share: The top-scoring fraction of the listed negatives, which becomes the `hard` pool.
    """

    share: float = 0.2


@dataclasses.dataclass(frozen=True)
class DensityFilter:
    """Drops each negative that is denser than every positive in any cell of a 6x6 grid on its central slice."""


@dataclasses.dataclass(frozen=True)
class ConfidentLearning:
    """Drops the negatives that the model being trained confidently scores as positives (Northcutt et al. 2021)."""


Stage = Fit | Propose | Rescore | DensityFilter | ConfidentLearning


@dataclasses.dataclass(frozen=True, kw_only=True)
class Trees:
    """A stage that fits boosted trees on top of the network that the other stages have trained.

    Attributes:
        held_back: Fraction of the training patients held out from the network, so that the trees are stacked on
            out-of-sample predictions.
        rounds: Number of trees on measurements alone, and number of trees on the network's output.
        depth: Maximum depth of a tree.
        learning_rate: XGBoost's shrinkage factor.
        copies: Number of augmented copies of each nodule.
        augmentation: The ranges of augmentation for those copies.
    """

    held_back: float = 0.25
    rounds: tuple[int, int] = (100, 60)
    depth: int = 1
    learning_rate: float = 0.05
    copies: int = 8
    augmentation: Augmentation = dataclasses.field(default_factory=lambda: Augmentation(shift=1.5, warp=0, degrade=0))


@dataclasses.dataclass(frozen=True)
class Recipe:
    """A sequence of training stages and their shared settings.

    Attributes:
        stages: The stages, in order.
        optimizer: `muon`, `adam`, or `sgd` with momentum 0.9.
        weight_decay: The optimizer's weight decay.
        warm_up: Number of steps over which the learning rate rises from 0.
        model_args: Keyword arguments for the builder.
        trees: The last stage of a boosted model, whose first member the other stages train.
        member_recipe: For a fusion, the name of the recipe that trains its members. None uses the shipped members.
        loss: Replaces the task's loss. Maps (targets, outputs) to one value per sample, like a Keras loss function.
        augment: Maps a batch's (patches, targets) to new ones, after its stage's `augmentation`.

    Example:
        >>> recipe = Recipe([Fit(steps=500, learning_rate=(3e-3, 0))], model_args={"width": 0.25})
    """

    stages: Sequence[Stage]
    optimizer: str = "muon"
    weight_decay: float = 0.0
    warm_up: int = 0
    model_args: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    trees: Trees | None = None
    member_recipe: str | None = None
    loss: Callable[[Any, Any], Any] | None = None
    augment: Callable[[Any, Any], tuple[Any, Any]] | None = None

    @property
    def proposal_detectors(self) -> list[str]:
        """The other models whose false positives the `Propose` stages add to the negatives."""
        return [stage.detector for stage in self.stages if isinstance(stage, Propose) and stage.detector]


def build_reducer_recipe(steps: int, **model_args: Any) -> Recipe:
    """Builds a recipe that trains on nodule_net's false positives, with two rounds of hard-negative mining.

    With negatives from only a few scans, a false-positive reduction model learns to score any unfamiliar lung as a
    nodule. The recipe therefore takes many negatives from the positives' own crops, pastes nodules into negatives, and
    simulates other scanners.

    Args:
        steps: Total number of gradient steps.
        **model_args: Keyword arguments for the builder.

    Returns:
        The recipe.
    """
    fit = Fit(
        learning_rate=(3e-3, 0),
        positives=0.4,  # Copy-paste augmentation raises this to about 0.5.
        negatives={"listed": 0.5, "hard": 0.4, "background": 0.1},
        augmentation=SCANNER_AUGMENTATION,
    )
    propose = Propose(detector="nodule_net", per_scan=300, per_crop=6)
    stages = [propose, *fit.interleave_mining(Rescore(), [steps // 3] * 3)]
    return Recipe(stages, weight_decay=0.1, warm_up=50, model_args=model_args)


def build_detector_recipe(steps_by_size: Mapping[int, int], **model_args: Any) -> Recipe:
    """Builds a recipe for a padded detector with a large receptive field.

    Mining with such a network is slow, so it trains on nodule_net's false positives instead.

    Args:
        steps_by_size: Number of gradient steps at each crop size, in order.
        **model_args: Keyword arguments for the builder.

    Returns:
        The recipe.
    """
    fit = dataclasses.replace(DETECTION_FIT, mosaic=True, batch_size=4, negatives={"listed": 0.8, "background": 0.2})
    segments = zip(fit.split_steps(list(steps_by_size.values())), steps_by_size, strict=True)
    stages: list[Stage] = [Propose(detector="nodule_net", per_scan=300, per_crop=1)]
    stages += [dataclasses.replace(segment, size=size) for segment, size in segments]
    return Recipe(stages, weight_decay=0.1, warm_up=50, model_args=model_args)


FLIP_AUGMENTATION = Augmentation(swap=0, shift=0, warp=0, degrade=0)
SCANNER_AUGMENTATION = Augmentation(haze=120, slice_mm=4, low_dose=150, sharpen=0.3, contrast=250, cut=0.1, plant=0.25)
DETECTION_FIT = Fit(
    learning_rate=(4e-3, 0),
    positives=0.4,
    negatives={"hard": 0.8, "listed": 0.08, "background": 0.12},
    augmentation=Augmentation(shift=5.5),
)
# The detectors' papers train on crops of 96 voxels. Their epochs are passes over the nodules, as in DeepLung.
LARGE_CROP_FIT = Fit(
    learning_rate=(0, 0), by_positives=True, size=96, batch_size=8, augmentation=Augmentation(shift=8, degrade=0)
)
# No scale augmentation: size is the best single predictor of malignancy.
MALIGNANCY_RECIPE = Recipe(
    [Fit(steps=1200, learning_rate=(3e-3, 0), graded=True, augmentation=Augmentation(shift=2, scale=1))],
    weight_decay=0.3,
    warm_up=50,
)
MEASUREMENT_RECIPE = Recipe(
    [Fit(steps=1200, learning_rate=(6e-3, 0), positives=0.45, augmentation=Augmentation(shift=2, warp=0.3))],
    weight_decay=0.1,
    warm_up=50,
)
LESION_RECIPE = Recipe([Fit(steps=5000, learning_rate=(8e-3, 0), size=80, batch_size=2)], weight_decay=0.05, warm_up=50)
