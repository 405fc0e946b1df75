import numpy as np
import pytest
import tensorflow as tf

import trainwatch_widgets as tw


@pytest.fixture
def watch():
    return tw.Watch()


def test_each_kind_is_told_from_its_value_and_survives_a_file(watch, tmp_path):
    values = np.random.default_rng(0).normal(size=500)
    image = np.arange(24, dtype=np.uint8).reshape(2, 4, 3)
    watch.log("number", tf.constant(2.5, tf.bfloat16))
    watch.log("values", [*values, np.nan, np.inf], bins=10)
    watch.log("matrix", [[1, 2, 3], [4, np.nan, 6]], rows=["a", "b"])
    watch.log("image", image)
    watch.log("note/ü", "<b>naïve</b>")
    watch.log("note/ü", "")
    run = tw.load(watch.run.save(tmp_path / "run.trainwatch"))
    views = [run.record(name).about["view"] for name in run.records]
    assert views == ["scalar", "histogram", "heatmap", "image", "text"]
    assert run.record("number")["value"].tolist() == [2.5]
    counts, edges = np.histogram(values, 10)
    np.testing.assert_array_equal(run.record("values")["counts"][0], counts)
    np.testing.assert_allclose(run.record("values")["edges"][0], edges)
    assert run.record("values")["non_finite"][0] == 2
    np.testing.assert_array_equal(run.record("matrix")["values"][0], [[1, 2, 3], [4, np.nan, 6]])
    np.testing.assert_array_equal(run.record("image")["pixels"][0], image)
    assert run.record("note/ü")["text"].tolist() == ["<b>naïve</b>", ""]


def test_a_value_is_copied(watch):
    matrix = np.zeros((2, 2), np.float32)
    watch.log("matrix", matrix)
    matrix += 1
    assert not watch.run.record("matrix")["values"].any()


@pytest.mark.parametrize("values", [[0, 0], [7e30, 7e30], [np.nan, np.nan], [-1e308, 1e308]])
def test_a_histogram_takes_any_values(watch, values):
    watch.log("odd", values)
    record = watch.run.record("odd")
    assert record["counts"].sum() + record["non_finite"][0] == 2
    assert (np.diff(record["edges"][0]) > 0).all()


def test_floats_become_pixels_by_their_range(watch):
    watch.log("unit", [[0.2, 0.4]], kind="image")
    watch.log("wide", [[-3, 1, 7]], kind="image")
    watch.log("told", [[-3, 1, 7]], kind="image", value_range=(0, 5))
    pixels = [watch.run.record(name)["pixels"].ravel().tolist() for name in watch.run.records]
    assert pixels == [[51, 102], [0, 102, 255], [0, 51, 255]]


def test_a_large_heatmap_is_averaged_in_blocks(watch):
    matrix = np.random.default_rng(0).random((600, 10))
    watch.log("tall", matrix)
    expected = matrix.reshape(200, 3, 10).mean(1)
    np.testing.assert_allclose(watch.run.record("tall")["values"][0], expected, rtol=1e-6)


def test_a_long_history_is_bounded_and_keeps_its_spike(watch):
    for step in range(5000):
        watch.log("rate", 99 if step == 777 else 1, step=step)
    record = watch.run.record("rate")
    assert len(record.steps) <= 1024
    assert record["max"].max() == 99


@pytest.mark.parametrize(
    ("name", "value", "options", "error", "words"),
    [
        ("frames", 1, {}, ValueError, "keeps the name"),
        ("", 1, {}, ValueError, "1 to 200 characters"),
        (3, 1, {}, TypeError, "must be a string"),
        ("a", None, {}, TypeError, "must be a number"),
        ("a", {"b": 1}, {}, TypeError, "must be a number"),
        ("a", [[1], [1, 2]], {}, TypeError, "must be a number"),
        ("a", 1j, {}, TypeError, "must be a number"),
        ("a", [], {}, ValueError, "empty"),
        ("a", np.ones((2, 2, 7)), {}, ValueError, 'kind="histogram"'),
        ("a", 1, {"kind": "scaler"}, ValueError, "Did you mean 'scalar'"),
        ("a", 1, {"kind": "text"}, TypeError, "Cannot log"),
        ("a", [1, 2], {"kind": "scalar"}, ValueError, "one number"),
        ("a", [1, 2], {"bin": 3}, ValueError, "Did you mean 'bins'"),
        ("a", [[1, 2]], {"columns": ["x"]}, ValueError, "1 names, for 2 columns"),
        ("a", "x" * 10_001, {}, ValueError, "at most 10,000"),
        ("taken", "text", {"step": 9}, ValueError, "already holds a scalar"),
        ("taken", 1, {"step": 4}, ValueError, "already at step 5"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_bad_input_says_why_and_records_nothing(watch, name, value, options, error, words):
    watch.log("taken", 1, step=5)
    with pytest.raises(error, match=words):
        watch.log(name, value, **options)
    assert watch.run.records == ["taken"]
    assert len(watch.run.record("taken").steps) == 1
