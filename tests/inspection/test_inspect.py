import keras
import numpy as np
import pytest
import tensorflow as tf

import trainwatch_widgets as tw
from tests.monitors.small import L, digits, mlp

X, Y = (part[:300] for part in digits())
LOSS = "sparse_categorical_crossentropy"


def norm(values):
    return np.linalg.norm(np.asarray(values, float))


@pytest.mark.parametrize("how", ["compiled", "given", "data set"])
def test_gradients_match_a_plain_tape(how):
    model, weights = mlp(), np.linspace(0.1, 2, 300, dtype="float32")
    if how == "given":
        run = tw.inspect(model, X, Y, weights, loss=LOSS)
    else:
        model.compile("sgd", LOSS)
        data = tf.data.Dataset.from_tensor_slices((X, Y, weights)).batch(100).repeat()
        run = tw.inspect(model, data) if how == "data set" else tw.inspect(model, X, Y, weights)
    with tf.GradientTape() as tape:
        hidden = model.layers[0](X[:256])
        loss = keras.losses.SparseCategoricalCrossentropy()(
            Y[:256], model.layers[1](hidden), weights[:256]
        )
    of_hidden, of_kernel = tape.gradient(loss, [hidden, model.weights[0]])
    for kind, name, values in [
        ("weight", "hidden/kernel", model.weights[0]),
        ("gradient", "hidden/kernel", of_kernel),
        ("activation", "hidden", hidden),
        ("activation_gradient", "hidden", of_hidden),
    ]:
        assert run.series(kind, name, "norm") == pytest.approx([norm(values)], rel=1e-4)
    assert run.metric("loss").values == pytest.approx([float(loss)], rel=1e-5)
    assert run.findings == []


def test_training_afterwards_is_as_if_it_had_not_run():
    def train(inspected):
        keras.utils.set_random_seed(0)
        inputs = L.Input((64,))
        hidden = L.Dropout(0.3)(L.BatchNormalization()(L.Dense(8)(inputs)))
        model = keras.Model(
            inputs, [L.Dense(10, "softmax", name="a")(hidden), L.Dense(1, name="b")(hidden)]
        )
        model.compile("adam", [LOSS, "mse"])
        if inspected:
            tw.inspect(model, X, [Y, Y])
        return model.fit(X, [Y, Y], batch_size=100, verbose=0).history, model.get_weights()

    np.testing.assert_equal(train(True), train(False))


def test_loss_scaling_is_undone():
    def gradient(policy):
        keras.config.set_dtype_policy(policy)
        model = mlp()
        model.compile("sgd", LOSS)
        return tw.inspect(model, X, Y).series("gradient", "hidden/kernel", "norm")

    assert gradient("mixed_float16") == pytest.approx(gradient("float32"), rel=0.02)


def test_without_targets_there_is_a_forward_pass_and_a_notice():
    run = tw.inspect(mlp(), X)
    assert run.series("activation", "out", "mean") == pytest.approx([0.1])
    assert "no gradients" in run.notices[0]
    with pytest.raises(ValueError, match="has no loss"):
        tw.inspect(mlp(), X, Y)


@pytest.mark.parametrize(
    ("depth", "options", "kind"),
    [
        (20, {"activation": "sigmoid"}, "vanishing_gradients"),
        (
            2,
            {"activation": "relu", "bias_initializer": keras.initializers.Constant(-10)},
            "dead_units",
        ),
        (
            2,
            {"activation": "tanh", "kernel_initializer": keras.initializers.RandomNormal(0, 5, 1)},
            "saturated_units",
        ),
        (12, {"activation": "relu", "kernel_initializer": "he_normal"}, None),
    ],
)
def test_a_bad_initialisation_is_found_and_a_good_one_passes(depth, options, kind):
    keras.utils.set_random_seed(0)
    layers = [L.Dense(32, **options) for _ in range(depth)]
    model = keras.Sequential([L.Input((64,)), *layers, L.Dense(10, "softmax")])
    run = tw.inspect(model, X, Y, loss=LOSS)
    assert [finding.kind for finding in run.findings[:1]] == ([kind] if kind else [])
