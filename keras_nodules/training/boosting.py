"""Fits the gradient-boosted trees of a composite model on the outputs of its networks."""

from collections.abc import Mapping, Sequence

import keras
import numpy as np

from keras_nodules import cad, tasks, zoo
from keras_nodules.cad import views
from keras_nodules.data import pipeline
from keras_nodules.data.shards import Shards
from keras_nodules.training.sampling import compute_soft_label
from keras_nodules.zoo import introspection
from keras_nodules.zoo.recipes import Trees

ClinicalFeatures = Mapping[str, Mapping[str, float]]
"""Feature values by scan id and feature name."""

# The column-sampling weight of the classifier's probability, relative to all its pooled features together.
_PROBABILITY_SAMPLING_WEIGHT = 3


def fit_booster(
    stage: Trees,
    feature_extractor: keras.Model,
    card: zoo.Card,
    partitions: Sequence[Shards],
    clinical_features: ClinicalFeatures,
    seed: int,
) -> str:
    """Fits an XGBoost booster in two phases.

    The first trees use all nodules, but only their measurements and clinical features. The remaining trees use the
    classifier's outputs, and therefore only the held-out nodules: its outputs on its training set are optimistically
    biased. They start from a zero margin instead of the first trees' residuals, which are mostly noise on so few
    nodules.

    Args:
        stage: The hyperparameters.
        feature_extractor: The composite model without its trees.
        card: Its model card.
        partitions: The shards that the classifier was trained on, and those held out from it.
        clinical_features: The clinical features by scan id.
        seed: The seed of the augmentation and of XGBoost.

    Returns:
        The booster as JSON.
    """
    import xgboost  # Imported lazily: no other model needs it, and it loads large native libraries.

    predictor = views.build_keras_predictor(feature_extractor, card)
    (training_rows, training_labels), (held_out_rows, held_out_labels) = (
        _extract_features(stage, predictor, shards, clinical_features, seed) for shards in partitions
    )
    metadata = introspection.get_network_metadata(feature_extractor)
    measurement_count = held_out_rows.shape[1] - metadata.classifier_features.shape[-1]
    measurement_rows = np.concatenate([training_rows, held_out_rows])
    measurement_rows[:, measurement_count:] = held_out_rows[:, :measurement_count] = np.nan
    parameters = {
        "objective": "binary:logistic",
        "max_depth": stage.depth,
        "eta": stage.learning_rate,
        "min_child_weight": 3 * stage.copies,
        "colsample_bynode": 0.3,
        "subsample": 0.5,
        "base_score": 0.5,
        "seed": seed,
    }
    measurement_matrix = xgboost.DMatrix(measurement_rows, np.concatenate([training_labels, held_out_labels]))
    booster = xgboost.train(parameters, measurement_matrix, stage.rounds[0])
    margins = booster.predict(xgboost.DMatrix(held_out_rows), output_margin=True)
    # Choosing among many features overfits so few nodules, so each split samples a single column.
    characteristic_count = sum(output.shape[-1] for output in metadata.outputs.values())
    pooled_count = held_out_rows.shape[1] - measurement_count - 1 - characteristic_count
    column_weights = (
        [0] * measurement_count
        + [_PROBABILITY_SAMPLING_WEIGHT * pooled_count]
        + [pooled_count / 4] * characteristic_count
        + [1] * pooled_count
    )
    parameters |= {"colsample_bynode": 1 / len(column_weights), "monotone_constraints": (0,) * measurement_count + (1,)}
    held_out_matrix = xgboost.DMatrix(
        held_out_rows, held_out_labels, base_margin=-margins, feature_weights=column_weights
    )
    booster = xgboost.train(parameters, held_out_matrix, stage.rounds[1], xgb_model=booster)
    return booster.save_raw("json").decode()


def _extract_features(
    stage: Trees, predictor: cad.PatchModel, shards: Shards, clinical_features: ClinicalFeatures, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the feature rows and soft labels of `stage.copies` augmented copies of each rated nodule."""
    pools = [
        pipeline.Pool(pool.points, pool.label, len(pool.points))
        for pool in tasks.Malignancy().build_pools(shards, training=True)
    ]
    samples = pipeline.stream_balanced_samples(
        shards, pools, size=zoo.PATCH_SIZE, augmentation=stage.augmentation, seed=seed
    )
    rows, labels = [], []
    for batch in samples.take(stage.copies * sum(len(pool.points) for pool in pools)).batch(32).as_numpy_iterator():
        points = (pools[1 - int(label)].points[row] for label, row in zip(batch["label"], batch["row"], strict=True))
        batch_features = [clinical_features.get(shards.scans[int(point[0])].id, {}) for point in points]
        rows.append(predictor.predict(batch["patch"], batch_features)["probability"])
        labels.append(compute_soft_label(batch["ratings"][:, 0]).numpy())
    return np.concatenate(rows), np.concatenate(labels)
