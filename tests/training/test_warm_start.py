import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from trainwatch_widgets.training import warm_start


class Gate(keras.layers.Layer):
    """Not registered, so a .keras file that holds it cannot be rebuilt."""

    def build(self, shape):
        self.gain = self.add_weight(shape=(4,), name="gain")
        self.inner = layers.Dense(4, name="inner")
        self.inner.build(shape)

    def call(self, x):
        return self.inner(x) * self.gain


def build(outputs=2, encoder="encoder", last="extra", custom=False, name="old"):
    x = keras.Input((4,))
    normed = layers.BatchNormalization(name="norm")(layers.Dense(4, name="dense")(x))
    stack = [
        keras.Input((3, 4)),
        layers.GRU(4, name="gru"),
        keras.Model(x, normed, name=encoder),
        keras.Sequential([layers.Dense(4, name="dense")], name="decoder"),
        *([Gate(name="gate")] if custom else []),
        layers.Dense(outputs, name="head"),
        layers.Dense(1, name=last, use_bias=False),
    ]
    model = keras.Sequential(stack, name=name)
    for weight in model.weights:
        weight.assign(np.random.default_rng(id(weight)).uniform(1, 2, weight.shape))
    return model


def stored(model, form, folder):
    model.compile("adam", "mse")
    model.optimizer.build(model.trainable_variables)
    if form == "model":
        return model
    if form.startswith("checkpoint"):
        prefix = tf.train.Checkpoint(model=model).save(str(folder / "ckpt"))
        return folder if form.endswith("directory") else prefix
    path = folder / f"old.{form.split()[0]}"
    model.save_weights(path) if form == "weights.h5" else model.save(path)
    return path


FORMS = ["model", "keras", "keras plain", "weights.h5", "h5", "checkpoint", "checkpoint directory"]


@pytest.mark.parametrize("form", FORMS)
def test_loads_by_name_and_reports(form, tmp_path):
    custom = form != "keras plain"
    old, new = build(custom=custom), build(3, last="fresh", custom=custom, name="new")
    before = new.get_weights()
    report = warm_start(new, stored(old, form, tmp_path))
    np.testing.assert_equal(new.get_weights(), old.get_weights()[:-3] + before[-3:])
    assert len(report.matched) == len(before) - 3
    assert report.missing == ["fresh/kernel"]
    assert report.mismatched == {"head/kernel": ((4, 3), (4, 2)), "head/bias": ((3,), (2,))}
    assert ["extra/" in name for name in report.unused] == [True]
    assert "Another shape: head/kernel (4, 3) against (4, 2)" in str(report)


@pytest.mark.parametrize("form", ["model", "weights.h5"])
@pytest.mark.parametrize(
    "rename",
    [
        {"encoder": "body", "head": None},
        lambda name: None if name.startswith("head/") else name.replace("encoder/", "body/"),
    ],
)
def test_rename(form, rename, tmp_path):
    old, new = build(), build(encoder="body")
    report = warm_start(new, stored(old, form, tmp_path), rename)
    assert report.missing == ["head/kernel", "head/bias"]
    assert report.matched["body/norm/gamma"].startswith("encoder/norm/")
    np.testing.assert_equal(new.layers[1].get_weights(), old.layers[1].get_weights())


def test_rename_moves_a_model_into_a_part_and_wins_over_a_namesake():
    old, new = build(), build()
    assert len(warm_start(new, old.layers[1], {"": "encoder"}).matched) == 6
    warm_start(new, old, {"decoder": "encoder"})
    np.testing.assert_equal(new.layers[1].get_weights()[:2], old.layers[2].get_weights())


def test_a_checkpoint_of_plain_variables(tmp_path):
    kernel = tf.Variable(np.full((4, 2), 7, "float32"), name="net/head/kernel")
    twin = tf.Variable(np.zeros((4, 4), "float32"), name="dense/kernel")
    prefix = tf.train.Checkpoint(a=kernel, b=twin).save(str(tmp_path / "ckpt"))
    report = warm_start(model := build(), prefix)
    assert (model.get_layer("head").kernel.numpy() == 7).all()
    assert report.unused == ["dense/kernel"]  # the encoder's or the decoder's: no guess is made


def test_a_weights_file_is_not_read_into_other_weights(tmp_path):
    def normed(bias, **options):
        dense = layers.Dense(2, name="d", use_bias=bias)
        return keras.Sequential(
            [keras.Input((2,)), dense, layers.BatchNormalization(name="n", **options)]
        )

    normed(False, scale=False).save_weights(tmp_path / "old.weights.h5")
    assert warm_start(normed(True), tmp_path / "old.weights.h5").matched == {"d/kernel": "d/0"}


def test_bad_input_changes_nothing(tmp_path):
    old, new = build(), build()
    before = new.get_weights()
    for name in ("bad.keras", "bad.h5", "bad.index"):
        (tmp_path / name).write_text("not weights")
        with pytest.raises(ValueError, match="damaged"):
            warm_start(new, tmp_path / name)
    for name in ("absent.keras", "absent", "."):
        with pytest.raises(FileNotFoundError):
            warm_start(new, tmp_path / name)
    with pytest.raises(ValueError, match="Did you mean 'encoder'"):
        warm_start(new, old, {"encodr": "encoder"})
    with pytest.raises(ValueError, match="gives both"):
        warm_start(new, old, {"encoder/dense": "head", "decoder/dense": "head"})
    with pytest.raises(ValueError, match="no weights yet"):
        warm_start(keras.Sequential([layers.Dense(1)]), old)
    with pytest.raises(TypeError, match="must be a model"):
        warm_start(new, old.get_weights())
    with pytest.warns(match="loaded nothing"):
        warm_start(new, old, {"": "elsewhere"})
    np.testing.assert_equal(new.get_weights(), before)
