"""Queries and thinning, on frames made from known numbers."""

import numpy as np
import pytest

import trainwatch_widgets as tw
from tests.conformance.by_hand import statistics
from trainwatch_widgets.reduce import activity
from trainwatch_widgets.reduce.numpy_tensors import NUMPY
from trainwatch_widgets.reduce.plan import Plan
from trainwatch_widgets.reduce.reads import Read
from trainwatch_widgets.run import frames, stats, units
from trainwatch_widgets.run.schema import Layer, Schema, Tensor
from trainwatch_widgets.run.table import Table

LAYERS = ["a", "block/b", "block/c"]


def frame(gradients=(), output=None):
    arrays = {3 + row: np.float32(gradient) for row, gradient in enumerate(gradients)}
    arrays |= {6 + row: np.float32(gradient) * (row + 1) for row, gradient in enumerate(gradients)}
    reads = [Read(row, row) for row in arrays]
    if output is not None:
        arrays[9] = np.float32(output)
        reads.append(Read(9, 9, statistics=False, units=activity.UnitAxes()))
    found = Plan(NUMPY, reads, 10).run(arrays)
    made = {name: getattr(found, name) for name in ("stats", "hist_keys", "hist_counts")}
    return made | activity.shares(found.units) | {"drift": np.zeros((10, 2))}


def run_of(*made):
    tensors = [
        Tensor(k, f"{n}/kernel", n) for k in ("weight", "gradient", "update") for n in LAYERS
    ]
    tensors.append(Tensor("activation", "a", "a", shape=[None, None, 2]))
    layers = [Layer(name, "Dense", can_go_silent=True) for name in LAYERS]
    run = tw.Run()
    run._store.put("schema", Schema(layers, tensors).to_json())
    for step, arrays in enumerate(made):
        run._store.append("frames", step, arrays)
    return run


def test_contributions_in_each_mode():
    run = run_of(
        frame([[1e-25], [3.0, -4.0], [0.0]]),
        frame([[np.nan], [1.0], [1.0]]),
        frame([[0.0], [0.0], [0.0]]),
    )
    log = np.array([1, np.log(3.5 / 1e-25) + 1, 0])
    np.testing.assert_allclose(
        run.contributions("log"), [log / log.sum(), [0, 0.5, 0.5], [0] * 3], 1e-6
    )
    np.testing.assert_allclose(run.contributions("share")[0], [4e-52, 1, 0], 1e-5)
    np.testing.assert_allclose(run.contributions("update")[1], [0, 4 / 13, 9 / 13])


@pytest.mark.parametrize(
    ("query", "message"),
    [
        (lambda run: run.series("gradients", "a"), "Did you mean 'gradient'"),
        (lambda run: run.series("gradient", "b"), "Did you mean 'block/b'"),
        (lambda run: run.series("gradient", "a/kernl"), "Did you mean 'a/kernel'"),
        (lambda run: run.series("gradient", "a", "avg"), "Expected one of 'mean', 'std'"),
        (lambda run: run.series("activation", "a/kernel"), "Unknown layer 'a/kernel'"),
        (lambda run: run.histogram("weight", 3), "Unknown layer or weight 3"),
        (lambda run: run.activity("block"), "no recorded output"),
        (lambda run: run.activity("a", "probe"), r"Watch\(probe=data\)"),
        (lambda run: run.contributions("linear"), "'log', 'share', 'update'"),
        (lambda run: run.metric("loss"), "None has been recorded yet"),
    ],
)
def test_an_unknown_name_lists_the_valid_ones(query, message):
    with pytest.raises(ValueError, match=message):
        query(run_of(frame([[1.0]])))


def test_a_run_with_no_frames_answers_with_empty_arrays():
    run = run_of()
    assert run.series("gradient", "block").shape == run.activity("a").dead_rate.shape == (0,)
    assert run.histogram("update").counts.shape[0] == len(run.to_dataframe()) == 0
    assert run.contributions().shape == (0, 3)


@pytest.mark.parametrize("seed", range(20))
def test_a_merged_frame_equals_one_made_from_all_the_values(seed):
    rng = np.random.default_rng(seed)
    scale = 10.0 ** rng.integers(-28, 28)
    values = [np.float32(rng.normal(rng.normal(), 1, 40) * scale) for _ in range(5)]
    values[seed % 5][:3] = np.nan, 0, np.inf
    outputs = [rng.random((rng.integers(1, 6), 3, 2)) < 0.1 for _ in values]
    made = [frame([value], output) for value, output in zip(values, outputs, strict=True)]
    merged = run_of(frames.merge([frames.merge(made[:2]), *made[2:]]))
    whole = run_of(frame([np.concatenate(values)], np.concatenate(outputs)))
    for name, expected in statistics(values).items():
        expected /= np.sqrt(5) if name == "norm" else 1  # the norm stays that of one step
        np.testing.assert_allclose(merged.series("gradient", "a", name), expected, 1e-4)
    np.testing.assert_array_equal(*(r.histogram("gradient", "a").counts for r in (merged, whole)))
    for name in (
        "channels",
        "spatial",
        "samples",
        "dead_rate",
        "spatial_dead_rate",
        "activation_rate",
    ):
        np.testing.assert_allclose(*(getattr(r.activity("a"), name) for r in (merged, whole)), 1e-6)


def test_maps_of_different_sizes_merge():
    merged = frames.merge(
        [frame(output=np.ones((1, 2, 2))), frame(output=np.zeros((3, 3, 2))), frame()]
    )
    np.testing.assert_allclose(units.unpack(merged)[9].spatial, [[0.25, 0.25, 0]])
    np.testing.assert_allclose(units.unpack(merged)[9].channels, [2 / 11] * 2, 1e-6)


def test_silent_since():
    run = run_of(*(frame(output=[[step]]) for step in ([0, 1], [1, 1], [0, 0], [0, 1])))
    np.testing.assert_array_equal(run.activity("a").silent_since, [2, np.nan])


def test_thinning_keeps_the_start_the_end_extremes_and_counts():
    run, usual = run_of(), frame([[1.0, -1.0]])
    odd = {700: frame([[1e9, -1.0]]), 1500: frame([[np.nan, np.inf]])}
    for step in range(5000):
        run._store.append("frames", step, odd.get(step, usual))
    steps = run.steps
    assert 200 < len(steps) <= 512
    assert steps[:6].tolist() == list(range(6)) and steps[-100:].tolist() == list(range(4900, 5000))
    assert np.diff(steps).max() <= 32
    assert run.series("gradient", "a", "max")[np.searchsorted(steps, 700)] == 1e9
    assert run.series("gradient", "a", "non_finite").sum() == 2
    assert run.histogram("gradient", "a").counts.sum() == 2 * 4999
    assert sum(row.arrays["stats"][3, stats.STEPS] for row in run._frames) == 5000


def test_a_table_stays_under_its_bytes():
    table = Table(most_bytes=100_000)
    for step in range(1000):
        table.append(step, step, 0, 0.0, {"x": np.zeros(125)})
        assert sum(row.nbytes for row in table.rows) <= 100_000


def test_loss_spikes_survive_a_long_run():
    losses = np.random.default_rng(0).random(400_000)
    losses[[1234, 200_001, 300_000]] = 50, -7, np.nan
    run = tw.Run()
    for start in range(0, len(losses), 200):
        steps = np.arange(start, start + 200)
        run._store.add_metrics("batches", steps, {"loss": losses[steps]})
    metric = run.metric("loss")
    assert len(metric.steps) < 70_000 and (np.diff(metric.steps) > 0).all()
    assert {1234, 200_001, 300_000} < set(metric.steps)
    np.testing.assert_array_equal(metric.values, losses[metric.steps])
    assert np.nanmedian(metric.means[metric.steps < 100_000]) == pytest.approx(0.5, abs=0.01)


def test_merged_rates_are_each_outputs_own():
    def frame(samples, *outputs):
        rates = np.array([samples, samples, 0.5, 9, 9, 0, 0])
        maps = [(np.array(channels), np.array(area, ndmin=2)) for channels, area in outputs]
        return units.pack({row: units.UnitMaps(rates, *two) for row, two in enumerate(maps)})

    lost, unseen = units.NON_FINITE, np.nan
    first = frame(1, ([0, 1, lost], [0, unseen, unseen]), ([lost], []), ([0, 0], [1, 0]))
    second = frame(3, ([0, 0, 1], [0, 1, unseen]), ([1], []), ([0, 0], [1, 1]))
    merged = units.unpack(units.merge([first, second]))
    np.testing.assert_array_equal(merged[0].channels, [0, 0.25, lost])
    np.testing.assert_array_equal(merged[0].spatial, [[0, 1, unseen]])
    np.testing.assert_array_equal(merged[2].spatial, [[1, 0.75]])
    found = [one.rates[units.ACTIVATION_RATE : units.SATURATED] for one in merged.values()]
    np.testing.assert_array_equal(found, [[0.5, 0.5, 0.5], [np.nan] * 3, [0.5, 1, 0]])
