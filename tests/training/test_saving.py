import math
import random
import zipfile

import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.framework.config import disable_op_determinism, is_op_determinism_enabled

from trainwatch_widgets.run import active
from trainwatch_widgets.training import load_model, save_model, set_seed


def test_history_is_kept_across_a_resume_and_keras_opens_the_file(model, data, tmp_path):
    first = model.fit(*data, epochs=2, verbose=0).history
    path = save_model(model, tmp_path / "new" / "model.keras")
    np.testing.assert_equal(keras.saving.load_model(path).get_weights(), model.get_weights())
    loaded, history, run = load_model(path)
    assert (history.history, history.epoch, run) == (first, [0, 1], None)
    assert load_model(save_model(loaded, path)).history.history == first
    second = loaded.fit(*data, epochs=3, initial_epoch=2, verbose=0).history
    history = load_model(save_model(loaded, path), compile=False).history
    assert (history.history["loss"], history.epoch) == (first["loss"] + second["loss"], [0, 1, 2])
    assert list(path.parent.iterdir()) == [path]


def test_any_numbers_in_a_history(model, tmp_path):
    logs = {"loss": [np.float32(0.5), math.nan, tf.constant(math.inf)], "f1": [np.ones(2)]}
    history = load_model(
        save_model(model, tmp_path / "m.keras", history=logs), compile=False
    ).history
    np.testing.assert_equal(history.history, {"loss": [0.5, math.nan, math.inf], "f1": [[1, 1]]})


def test_a_plain_keras_file_has_an_empty_history(model, tmp_path):
    model.save(tmp_path / "m.keras")
    _, history, run = load_model(tmp_path / "m.keras", compile=False)
    assert (history.history, run) == ({}, None)


def test_a_failed_save_leaves_the_old_file(model, tmp_path):
    class Unsaveable(keras.layers.Identity):
        def get_config(self):
            raise NotImplementedError

    path = save_model(model, tmp_path / "m.keras")
    before = path.read_bytes()
    with pytest.raises(NotImplementedError):
        save_model(keras.Sequential([keras.Input((1,)), Unsaveable()]), path)
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], before)


def test_refuses(model, tmp_path):
    path = tmp_path / "m.keras"
    with pytest.raises(ValueError, match=r"ending in \.keras"):
        save_model(model, tmp_path / "m.h5")
    with pytest.raises(TypeError, match="list of numbers"):
        save_model(model, path, history={"loss": [object()]})
    with pytest.raises(TypeError, match="a Watch or a Run"):
        save_model(model, path, run="run.trainwatch")
    with pytest.raises(FileNotFoundError):
        load_model(path)
    path.write_text("not a model")
    with pytest.raises(ValueError, match="damaged"):
        load_model(path)
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("trainwatch/history.json", " " * 1_000_000)
    with pytest.raises(ValueError, match="100 times"):
        load_model(path)


def test_set_seed_repeats_training(data, monkeypatch, request):
    monkeypatch.setattr(active, "seed", None)
    request.addfinalizer(disable_op_determinism)

    def train(seed, **options):
        set_seed(seed, **options)
        stack = [keras.Input((4,)), keras.layers.Dropout(0.5), keras.layers.Dense(1)]
        model = keras.Sequential(stack)
        model.compile("sgd", "mse")
        loss = model.fit(*data, batch_size=8, verbose=0).history["loss"][0]
        return np.array([loss, random.random(), np.random.rand(), tf.random.uniform(())])

    other = train(2, deterministic=False)
    assert not is_op_determinism_enabled()
    first = train(np.int64(1))
    assert is_op_determinism_enabled()
    assert (train(1) == first).all() and (other != first).all()
    for seed in (-1, 2**32, 1.5, None, True):
        with pytest.raises(ValueError, match="whole number"):
            set_seed(seed)
