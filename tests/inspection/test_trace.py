import keras
import numpy as np
import pytest
import tensorflow as tf

import trainwatch_widgets as tw
from tests.monitors.small import L, digits, mlp

X, Y = (part[:8] for part in digits())
TOKENS = np.array([[1, 2, 2], [4, 1, 0]])


class Twice(keras.Model):
    def __init__(self):
        super().__init__()
        self.head = L.Dense(1, name="head")
        self.shared = L.Dense(3, "tanh", name="shared")
        self.table = L.Embedding(9, 3, name="table")

    def call(self, tokens):
        return self.head(tw.tap("doubled")(2 * self.shared(self.shared(self.table(tokens)))))


def test_each_call_has_its_own_output_and_gradient():
    model = Twice()
    with tw.trace(model) as t:
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(model(TOKENS) ** 2)
        tape.gradient(loss, model.trainable_weights)

    with tf.GradientTape() as tape:
        outputs = [model.table(TOKENS)]
        for step in (model.shared, model.shared, lambda x: 2 * x, model.head):
            outputs.append(step(outputs[-1]))
        loss = tf.reduce_sum(outputs[-1] ** 2)
    weights = [model.shared.kernel, model.table.embeddings]
    gradients, (of_kernel, of_table) = tape.gradient(loss, [outputs, weights])
    assert [call.name for call in t] == ["table", "shared", "shared", "doubled", "head"]
    for call, output, gradient in zip(t, outputs, gradients, strict=True):
        np.testing.assert_allclose(call.output, output, rtol=1e-6)
        np.testing.assert_allclose(call.output_gradient, gradient, rtol=1e-6)
    np.testing.assert_allclose(t["shared"][1].weight_gradients["kernel"], of_kernel, rtol=1e-6)
    sparse = t["table"][0].weight_gradients["embeddings"]
    assert isinstance(sparse, tf.IndexedSlices)
    np.testing.assert_allclose(*map(tf.convert_to_tensor, (sparse, of_table)), rtol=1e-6)


def test_steps_keep_their_own_weights_and_gradients_with_loss_scaling():
    model = mlp()
    optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(1.0), initial_scale=64)
    history = [model.get_weights()[2]]
    with tw.trace(model) as t:
        for _ in range(2):
            model(X)  # as for validation: no gradient reaches it
            with tf.GradientTape() as tape:
                loss = keras.losses.SparseCategoricalCrossentropy()(Y, model(X))
                loss = optimizer.scale_loss(loss)
            optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
            history.append(model.get_weights()[2])
    assert [call.weight_gradients["kernel"] for call in t["out"][::2]] == [None, None]
    for call, before, after in zip(t["out"][1::2], history, history[1:], strict=False):
        np.testing.assert_array_equal(call.weights["kernel"], before)
        np.testing.assert_allclose(call.weight_gradients["kernel"], before - after, atol=1e-6)


def test_one_layer_and_a_gradient_for_the_input():
    layer, x = L.Dense(2, name="alone"), tf.constant(X)
    with tw.trace(layer) as t:
        with tf.GradientTape() as tape:
            tape.watch(x)
            total = 3 * tf.reduce_sum(layer(x)) + tf.reduce_sum(L.Dense(1)(x))
        tape.gradient(total, x)
    assert t.layers == ["alone"]
    np.testing.assert_array_equal(t["alone"][0].output_gradient, np.full((8, 2), 3))
    with pytest.raises(ValueError, match="Did you mean 'alone'"):
        t["alon"]


def test_all_is_restored_after_an_error():
    model, before = mlp(), (L.Layer.__call__, tf.GradientTape.gradient)
    with pytest.raises(KeyError), tw.trace(model) as t:
        model(X)
        raise KeyError
    model(X)
    assert t.layers == ["hidden", "out"]
    assert len(t) == 2
    assert before == (L.Layer.__call__, tf.GradientTape.gradient)


def test_graph_code_is_pointed_out():
    model = mlp()
    with pytest.warns(RuntimeWarning, match="saw no eager call"), tw.trace(model):
        tf.function(model)(X)
