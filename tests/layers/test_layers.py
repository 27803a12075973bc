import keras
import numpy as np
import pytest
import tensorflow as tf
import xgboost
from scipy import special

from keras_nodules import layers
from keras_nodules.errors import UsageError

RNG = np.random.default_rng(0)


def test_hu_window_maps_air_to_zero_in_float32():
    values = layers.HUWindow(dtype="mixed_bfloat16")(np.float32([-3000, -1000, -993, -300, 400, 2000]))
    np.testing.assert_allclose(values, [0, 0, 0.005, 0.5, 1, 1], atol=1e-6)


def test_attention_gate_implements_equations_7_and_8():
    x, g = RNG.normal(size=(2, 4, 4, 4, 3)), RNG.normal(size=(2, 2, 1, 2, 5))
    gate = layers.AttentionGate(6)
    gate([x, g])
    gate.set_weights([RNG.normal(size=weight.shape) for weight in gate.weights])
    w_x, w_g, b_g, psi, b_psi = (weight[0, 0, 0] if weight.ndim > 1 else weight for weight in gate.get_weights())
    upsampled = g.repeat(2, 1).repeat(4, 2).repeat(2, 3)
    alpha = special.expit(np.maximum(x @ w_x + upsampled @ w_g + b_g, 0) @ psi + b_psi)
    for actual, expected in zip(gate([x, g]), (x * alpha, alpha), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-4)
    with pytest.raises(UsageError, match="must divide"):
        layers.AttentionGate(6)([x, x[:, :3]])


def test_central_pooling_preserves_the_centre_and_pools_the_edges():
    x = np.float32(RNG.normal(size=(1, 24, 24, 24, 2)))
    pooled = np.asarray(layers.CentralPooling()(x))
    assert pooled.shape == (1, 12, 12, 12, 2)
    np.testing.assert_array_equal(pooled[:, 3:9, 3:9, 3:9], x[:, 9:15, 9:15, 9:15])
    np.testing.assert_array_equal(pooled[0, 0, 10, 2], x[0, :4, 17:20, 7:9].max(axis=(0, 1, 2)))


def test_center_residual_adds_the_upsampled_centre():
    x = np.float32(RNG.normal(size=(1, 12, 12, 12, 1)))
    layer = layers.CenterResidual()
    layer(x)
    layer.set_weights([np.ones((2, 2, 2, 1, 1)), np.zeros(1)])
    np.testing.assert_allclose(layer(x), x + x[:, 3:9, 3:9, 3:9].repeat(2, 1).repeat(2, 2).repeat(2, 3), atol=1e-6)


def test_majority_mean_averages_the_majority():
    votes = np.float32([[0.482, 0.997, 0.993], [0.1, 0.9, 0.3], [0.6, 0.7, 0.8]])
    np.testing.assert_allclose(layers.MajorityMean()(np.hsplit(votes, 3)), [[0.995], [0.2], [0.7]], atol=1e-6)


def test_peaks_decodes_the_local_maximum():
    maps = np.zeros((1, 3, 4, 5, 5), np.float32)
    maps[0, 1, 2, 3] = 2, 0.25, -0.5, 0, np.log(3)
    maps[0, 1, 2, 2, 0] = 1
    rows = np.asarray(layers.Peaks(4)(maps))[0]
    np.testing.assert_allclose(rows[1, 2, 3], [6.5, 7.5, 13.5, 12, special.expit(2)], rtol=1e-5)
    assert rows[1, 2, 2, 4] == 0


@pytest.mark.parametrize(("channels", "filters", "groups", "stride"), [(96, 96, 32, 1), (24, 48, 8, 2)])
def test_grouped_conv3d_matches_conv3d_without_xla(channels, filters, groups, stride):
    x = tf.constant(RNG.normal(size=(2, 5, 4, 3, channels)), tf.float32)
    grouped, reference = (
        layer_class(filters, 3, stride, groups=groups) for layer_class in (layers.GroupedConv3D, keras.layers.Conv3D)
    )
    grouped.build(x.shape), reference.build(x.shape)
    grouped.set_weights(reference.get_weights())
    np.testing.assert_allclose(grouped(x), reference(x), atol=1e-5)

    def is_xla_compiled(layer):
        return "_XlaMustCompile" in str(tf.function(layer).get_concrete_function(x).graph.as_graph_def())

    assert (is_xla_compiled(grouped), is_xla_compiled(reference)) == (False, True)


def test_grouped_conv3d_uses_the_native_gpu_kernel_outside_portable_kernel_scope(monkeypatch):
    kernels = []
    monkeypatch.setattr(keras.distribution, "list_devices", lambda: ["gpu:0"])
    monkeypatch.setattr(keras.layers.Conv3D, "convolution_op", lambda _, x, kernel: kernels.append(kernel.shape) or x)
    layer, x = layers.GroupedConv3D(8, 1, groups=4), np.ones((1, 1, 1, 1, 8))
    layer(x)
    with layers.portable_kernel_scope():
        layer(x)
    assert [tuple(shape[-2:]) for shape in kernels] == [(2, 8), (8, 8)]


@pytest.mark.parametrize(("fixed", "expected"), [(True, [11, 22, 3, 30]), (False, [1, 12, 23, 30])])
def test_mixed_link_implements_equation_7(fixed, expected):
    linked = layers.MixedLink(1, fixed)([np.float32([[1, 2, 3]]), np.float32([[10, 20, 30]])])
    assert np.ravel(linked).tolist() == expected


@pytest.mark.parametrize("depth", [1, 4])
def test_boosted_trees_matches_xgboost_on_missing_values_and_thresholds(depth):
    features = np.float32(RNG.normal(size=(300, 6)).round(1))
    labels = features[:, 0] * features[:, 1] + features[:, 2] > 0.7
    features[RNG.random(features.shape) < 0.15] = np.nan
    settings = {"objective": "binary:logistic", "max_depth": depth, "gamma": 0.5}
    booster = xgboost.train(settings, xgboost.DMatrix(features, labels), 60)
    probabilities = layers.BoostedTrees(booster.save_raw("json").decode())(features)
    np.testing.assert_allclose(probabilities[:, 0], booster.predict(xgboost.DMatrix(features)), atol=1e-5)


def test_densitometry_measures_a_part_solid_sphere_with_an_oversegmented_mask():
    distance = np.linalg.norm(np.indices((40, 40, 40)) - 19.5, axis=0)[None, ..., None]
    voxels, logits = np.select([distance < 4, distance < 8], [40, -600], -900), 9 * (10 - distance)
    diameter = layers.MaskDiameter()([logits, np.log([[0.8]])])
    volume, density, solid_diameter = map(np.ravel, layers.Densitometry()([np.float32(voxels), logits, diameter]))
    assert np.ravel(diameter) == pytest.approx(16, abs=0.1)
    assert (*volume, *density, *solid_diameter) == pytest.approx((2145, -600 + 640 / 8, 8), rel=0.03)


def test_peaks_decodes_the_highest_scoring_anchor_by_equation_9():
    maps = np.full((1, 3, 3, 3, 10), -9, np.float32)
    maps[0, 1, 2, 0] = 1, 0, 0, 0, 0, 2, 0.1, -0.2, 0.3, np.log(1.5)
    rows = np.reshape(layers.Peaks(4, anchors=(5, 10))(maps), (-1, 5))
    np.testing.assert_allclose(rows[rows[:, 4] > 0.1], [[6.5, 7.5, 4.5, 15, special.expit(2)]], atol=1e-5)


def test_median_slices_returns_the_medians_of_three_slabs():
    volume = np.float32(RNG.random((1, 12, 2, 3, 1)))
    padded = np.pad(volume[0, ..., 0], [(2, 2), (0, 0), (0, 0)])
    expected = [[np.median(padded[k + shift : k + shift + 4], 0) for shift in (0, 2, 4)] for k in (0, 4, 8)]
    np.testing.assert_allclose(layers.MedianSlices()(volume)[0], np.moveaxis(expected, 1, -1), atol=1e-6)


def test_merge_views_recovers_a_box_from_three_views():
    maps, views = np.float32(RNG.normal(size=(1, 2, 3, 4, 7, 5))), []
    for order in layers.projection.VIEW_AXES:
        transposed = maps.transpose(0, *np.add(order, 1), 4, 5)
        parts = transposed[..., [0, 0]] * [0, 1], transposed[..., [1 + order[1], 1 + order[2], 4, 4]]
        views += [np.float32(part).reshape(*transposed.shape[:4], -1) for part in parts]
    np.testing.assert_allclose(layers.MergeViews()(views), maps.reshape(1, 2, 3, 4, 35), atol=1e-6)


def test_position_sensitive_pooling_uses_only_each_bins_score_maps():
    maps = np.zeros((2, 4, 4, 4, 8 * 3), np.float32)
    maps[0, :2, 2:, 2:, 3 * 3 + 1] = maps[1, 2:, 2:, 2:, 3 * 3 + 1] = 8
    np.testing.assert_allclose(layers.PositionSensitivePooling(2)(maps), [[0, 1, 0], [0, 0, 0]])


def test_levels_decodes_probability_malignancy_and_box():
    nodule, _, malignancy, box = layers.Levels()(
        np.float32([[*np.log([0.5, 0.1, 0.1, 0.1, 0.1, 0.1]), 0.1, 0, -0.2, np.log(2)]])
    )
    np.testing.assert_allclose([nodule, malignancy], 0.5, atol=1e-6)
    np.testing.assert_allclose(box, [[1, 0, -2, 20]], atol=1e-5)
