"""Statistics, histograms and unit counts against NumPy in float64, on the host and the device."""

import numpy as np
import pytest
import tensorflow as tf

from tests.capture.reference import statistics
from trainwatch_widgets.capture import activity, device, host, kernels
from trainwatch_widgets.capture.summary import Summary
from trainwatch_widgets.run import bins, stats, units

SHAPES = {
    "normal": lambda rng, n: rng.normal(size=n),
    "centred": lambda rng, n: (x := rng.normal(size=n)) - x.mean(),
    "relu": lambda rng, n: np.maximum(rng.normal(size=n), 0),
    "nearly constant": lambda rng, n: 1 + 1e-5 * rng.normal(size=n),
    "signs": lambda rng, n: rng.choice([-1, 1], n) * (1 + 1e-4 * rng.random(n)),
    "negative": lambda rng, n: -rng.lognormal(0, 3, n),
    "rare": lambda rng, n: (rng.random(n) < 0.002) * rng.normal(size=n),
}
both = pytest.mark.parametrize("where", [host, device], ids=["host", "device"])


def assert_row(row, values):
    for name, expected in statistics([values]).items():
        np.testing.assert_allclose(row[stats.COLUMNS.index(name)], expected, 1e-4, err_msg=name)


def counted(values):
    values = np.float64(values[np.isfinite(values) & (values != 0)])
    level = np.searchsorted(bins.EDGES[bins.SIDE + 1 : -1], np.abs(values), side="right")
    return np.bincount(
        np.where(values > 0, bins.SIDE + level, bins.SIDE - 1 - level), None, bins.BINS
    )


@both
@pytest.mark.parametrize("shape", SHAPES)
def test_statistics_and_histograms_at_any_size_and_scale(where, shape):
    rng = np.random.default_rng(0)
    for size in (3, 15, 16, 17, 1000, 4096, 4097, 70_001):
        for scale in (1e-30, 1e-19, 1, 1e19, 1e30):
            values = (SHAPES[shape](rng, size) * scale).astype("float32")
            if rng.random() < 0.3:
                values[rng.integers(1, size, 3)] = np.nan, np.inf, -np.inf
            values[np.abs(values) < 1e-37] = 0  # TensorFlow flushes these
            (row,), keys, counts = where.summarise([(tf.constant(values), None, 1.0, 0)])
            assert_row(row, values)
            found, expected = bins.dense(keys, counts, [0]), counted(values)
            if row[stats.SAMPLED]:
                assert size > kernels.SAMPLE
                assert np.abs(np.cumsum(found - expected)).max() < 0.05 * expected.sum()
                assert found.sum() == pytest.approx(expected.sum(), rel=1e-5)
            else:
                np.testing.assert_array_equal(found, expected)


@both
def test_a_difference_and_a_factor(where):
    a, b = np.random.default_rng(1).normal(size=(2, 37, 9)).astype("float32")
    (row,), keys, counts = where.summarise([(tf.constant(a), tf.constant(b), 2**-15, bins.BINS)])
    assert_row(row, (a - b) / 2**15)
    np.testing.assert_array_equal(bins.dense(keys, counts, [1]), counted((a - b) / 2**15))


def test_the_ends_of_float32():
    values = np.array([1e-45, -3e-41, 1.2e-38, 3.4e38, -3.4e38, -0.0], "float32")
    (row,), keys, counts = host.summarise([(values, None, 1.0, 0)])
    assert_row(row, values)
    np.testing.assert_array_equal(bins.dense(keys, counts, [0]), counted(values))


@both
def test_nothing_finite_and_nothing_at_all(where):
    tensors = [tf.constant([np.nan, np.inf]), tf.zeros((0, 3))]
    rows, keys, _ = where.summarise([(tensor, None, 1.0, 0) for tensor in tensors])
    assert np.isnan(rows[:, : stats.NON_FINITE]).all()
    assert (rows[:, stats.NON_FINITE].tolist(), len(keys)) == ([2, 0], 0)


@pytest.mark.parametrize("channels", [2, 3, 64, 100, 4096])
def test_a_sample_does_not_alias_with_the_channels(channels):
    values = np.zeros((409_600 // channels, channels), "float32")
    values[:] = np.where(np.arange(channels) % 2, -1, 1)
    state = np.random.get_state()[1].copy()
    (row,), _, counts = host.summarise([(values, None, 1.0, 0)])
    assert row[stats.SAMPLED]
    assert counts[0] / values.size == pytest.approx((values < 0).mean(), abs=0.01)
    assert (np.random.get_state()[1] == state).all()


def test_pieces_of_different_types_pool_into_one_row():
    rng = np.random.default_rng(2)
    pieces = [rng.normal(3, 1, 50).astype(dtype) for dtype in ("float32", "float64", "float16")]
    summary = Summary(3)
    for piece in pieces:
        summary.add(2, tf.constant(piece))
    summary.add(0, tf.constant(pieces[0]))
    summary.add_zeros(2, 10)
    arrays, whole = summary.arrays(), np.concatenate([*pieces, np.zeros(10)])
    assert_row(arrays["stats"][2], whole)
    assert np.isnan(arrays["stats"][1, stats.RMS])
    found = bins.dense(arrays["hist_keys"], arrays["hist_counts"], [2])
    np.testing.assert_array_equal(found, counted(whole))


@pytest.mark.parametrize("dtype", ["float32", "float64"], ids=["host", "device"])
@pytest.mark.parametrize("channels_first", [False, True])
def test_unit_counts_add_up_by_samples(dtype, channels_first):
    rng = np.random.default_rng(3)
    values = np.maximum(rng.normal(-1, 1, (13, 3, 7, 11)), 0).astype(dtype)
    values[..., 4], values[:, 1, 2], values[0, 0, 0, :2] = 0, 0, (np.nan, np.inf)
    laid_out = np.moveaxis(values, -1, 1) if channels_first else values
    parts = [activity.count(tf.constant(p), None, channels_first) for p in np.split(laid_out, [10])]
    found = units.unpack(activity.shares({5: parts[0] + parts[1]}))[5]
    on = np.isfinite(values) & (values != 0)
    np.testing.assert_allclose(found.channels, on.mean((0, 1, 2)), 1e-6)
    np.testing.assert_allclose(found.spatial, on.mean((0, 3)), 1e-6)
    np.testing.assert_allclose(found.rates[:5], [13, 13 * 21, on.mean(), 1 / 11, 1 / 21])


def test_a_large_map_is_averaged_in_blocks_and_its_dead_share_stays_exact():
    values = np.ones((1, 200, 100, 1), "float32")
    values[:, ::2] = 0
    found = units.unpack(activity.shares({0: activity.count(values)}))[0]
    np.testing.assert_array_equal(found.spatial, np.full((100, 100), 0.5))
    assert found.rates[units.SPATIAL_DEAD_RATE] == 0.5
