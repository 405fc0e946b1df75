import keras
import numpy as np
import pytest
import tensorflow as tf

import trainwatch_widgets as tw
from tests.monitors.small import L, digits

X, Y = (part[:32] for part in digits())


def figures(text):
    pairs = (line.rsplit(" ", 1) for line in text.splitlines())
    return {label: float(value) for label, value in pairs}


@pytest.mark.parametrize("mode", [lambda f: f, tf.function], ids=["eager", "graph"])
def test_it_prints_the_std_of_the_tensor_and_its_gradient(capfd, mode):
    @mode
    def gradient(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            loss = tf.reduce_sum(tw.tap("x", print=True)(x) ** 2)
        return tape.gradient(loss, x)

    np.testing.assert_array_equal(gradient(tf.constant(X)), 2 * X)
    expected = {"x: std": X.std(), "x gradient: std": 2 * X.std()}
    assert figures(capfd.readouterr().out) == pytest.approx(expected, rel=1e-4)


def test_other_summaries(capfd):
    tw.tap("a", print=True, summary=["min", "abs_max"])(tf.constant([-3.0, 2.0]))
    tw.tap("b", print=True, summary=tf.shape)({"k": tf.zeros((4, 2)), "n": tf.constant(1)})
    assert capfd.readouterr().out == "a: min -3.0 abs_max 3.0\nb:0: shape_v2 [4 2]\n"
    with pytest.raises(ValueError, match="Did you mean 'std'"):
        tw.tap("a", summary="stdev")
    with pytest.raises(TypeError, match="needs a name"):
        tw.tap(tf.zeros(2))


class Confident(keras.Model):
    def __init__(self, tap):
        super().__init__()
        self.dense, self.softmax, self.tap = L.Dense(10, name="dense"), L.Softmax(), tap

    def call(self, x):
        return self.tap("out")(keras.activations.softmax(self.tap("logits")(80 * self.dense(x))))


def test_a_watch_records_it_and_training_is_unchanged():
    def train(tap, *callbacks):
        keras.utils.set_random_seed(0)
        model = Confident(tap)
        model.compile("sgd", "sparse_categorical_crossentropy")
        model.fit(X, Y, epochs=2, verbose=0, callbacks=list(callbacks))
        return model.get_weights()

    watch, plain = tw.Watch(every=1, rules=False), train(lambda name: lambda x: x)
    np.testing.assert_equal(train(tw.tap, watch), plain)
    np.testing.assert_equal(train(lambda name: tw.tap(name, print=True)), plain)
    series = watch.run.series
    for kind, factor in [("activation", 80), ("activation_gradient", 1 / 80)]:
        np.testing.assert_allclose(series(kind, "logits"), factor * series(kind, "dense"), 1e-4)
        assert (series(kind, "logits") > 0).all()


@pytest.mark.parametrize("printing", [False, True])
def test_between_the_layers_of_a_functional_model_it_keeps_the_mask(capfd, printing):
    tokens = L.Input((3,))
    embedded = tw.tap("embedded", print=printing)(L.Embedding(5, 2, mask_zero=True)(tokens))
    model = keras.Model(tokens, L.GlobalAveragePooling1D()(embedded))
    with tw.trace(model) as t:
        pooled = model(np.array([[4, 0, 0]]))
    np.testing.assert_allclose(pooled[0], model.get_weights()[0][4])
    assert t["embedded"][0].output.shape == (1, 3, 2)
    assert ("embedded: std" in capfd.readouterr().out) == printing


def test_under_xla_it_is_silent_and_says_so():
    double = tf.function(lambda x: 2 * tw.tap("x", print=True)(x), jit_compile=True)
    with pytest.warns(RuntimeWarning, match="XLA cannot print"):
        assert double(tf.constant(2.0)) == 4
