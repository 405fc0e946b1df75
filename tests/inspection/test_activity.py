import keras
import numpy as np
import pytest
import tensorflow as tf

import trainwatch_widgets as tw
from tests.monitors.small import L, digits, output_of

X = digits()[0][:203].reshape(-1, 8, 8, 1)


@pytest.fixture(scope="module")
def model():
    keras.utils.set_random_seed(0)
    layers = [L.Conv2D(6, 3, activation="relu", name="conv"), L.Dropout(0.5), L.Flatten()]
    layers += [L.BatchNormalization(), L.Dense(9, "relu", name="dense"), L.Dense(2, name="out")]
    model = keras.Sequential([L.Input((8, 8, 1)), *layers])
    model.layers[0].bias.assign([-9, 0, 0, 0, 0, 0])
    return model


@pytest.mark.parametrize(
    "form",
    [
        lambda: X,
        lambda: tf.data.Dataset.from_tensor_slices((X, np.arange(203))).batch(100),
        lambda: (X[at : at + 90] for at in range(0, 203, 90)),
    ],
    ids=["array", "data set", "generator"],
)
def test_activity_is_exact_with_a_short_last_batch(model, form):
    run = tw.measure_activity(model, form(), batch_size=64, progress=False)
    conv, dense = (output_of(model, name, X) for name in ("conv", "dense"))
    activity = run.activity("conv")
    assert (run.steps.tolist(), activity.samples.tolist()) == ([0], [203])
    np.testing.assert_allclose(activity.channels[0], (conv != 0).mean((0, 1, 2)), rtol=1e-6)
    np.testing.assert_allclose(activity.spatial[0], (conv != 0).mean((0, 3)), rtol=1e-6)
    dead = [(~conv.any((0, 1, 2))).mean(), (~dense.any(0)).mean()]
    assert dead[0] >= 1 / 6
    assert run.model_activity("dead_rate").mean[0] == pytest.approx(np.mean(dead))
    assert run.series("activation", "dense", "std")[0] == pytest.approx(dense.std(), rel=1e-4)
    assert run.histogram("activation", "dense").counts.sum() == np.count_nonzero(dense)


def test_it_shows_progress_and_the_run_can_be_saved(model, capsys, tmp_path):
    run = tw.measure_activity(model, X, max_samples=150)
    assert "150/150" in capsys.readouterr().err
    loaded = tw.load(run.save(tmp_path / "activity.trainwatch"))
    assert loaded.activity("dense").samples.tolist() == [150]
    assert "first 150 samples" in loaded.notices[0]


def test_an_unbuilt_model_is_built():
    run = tw.measure_activity(keras.Sequential([L.Dense(3, "relu", name="d")]), X, progress=False)
    assert run.activity("d").channels.shape == (1, 3)


def test_bad_arguments(model):
    with pytest.raises(TypeError, match="takes a Keras 3 model"):
        tw.measure_activity(X, model)
    with pytest.raises(ValueError, match="at least 1"):
        tw.measure_activity(model, X, batch_size=0)
    with pytest.raises(ValueError, match="is empty"):
        tw.measure_activity(model, X[:0], progress=False)
