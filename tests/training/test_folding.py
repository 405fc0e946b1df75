import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from trainwatch_widgets.training import fold_batch_norm

Norm = layers.BatchNormalization
RANGES = {"gamma": (0.5, 1.2), "moving_variance": (0.5, 1.5)}


def fold(model):
    """Fold with untidy statistics, and hold the result against the original."""
    rng = np.random.default_rng(0)
    for weight in model.weights:
        if weight.name in ("bias", "beta", "moving_mean", *RANGES):
            weight.assign(rng.uniform(*RANGES.get(weight.name, (-0.3, 0.3)), weight.shape))
    x = keras.tree.map_structure(
        lambda t: rng.uniform(0, 3, (3, *t.shape[1:])).astype(t.dtype),
        model.inputs[0] if isinstance(model, keras.Sequential) else model.input,
    )
    expected = keras.tree.flatten(model(x))
    folded = fold_batch_norm(model)
    for got, again, want in zip(
        *map(keras.tree.flatten, (folded(x), model(x), expected)), strict=True
    ):
        assert np.std(want) > 0.01
        np.testing.assert_allclose(got, want, rtol=0, atol=1e-4)
        np.testing.assert_array_equal(again, want)
    assert not {id(w) for w in folded.weights} & {id(w) for w in model.weights}
    return folded


def norms(model):
    return sum(weight.name == "moving_mean" for weight in model.weights)


@pytest.mark.parametrize(
    ("shape", "kind", "options", "norm"),
    [
        ((4,), "Dense", {"units": 3}, {"epsilon": 0.7}),
        ((5, 4), "Dense", {"units": 3, "use_bias": False}, {"center": False}),
        ((5, 4), "Conv1D", {"filters": 3, "padding": "causal"}, {"scale": False}),
        ((5, 5, 4), "Conv2D", {"filters": 6, "groups": 2}, {"axis": 3}),
        ((4, 5, 5), "Conv2D", {"filters": 3, "data_format": "channels_first"}, {"axis": 1}),
        ((4, 4, 4, 2), "Conv3D", {"filters": 3, "bias_constraint": "non_neg"}, {}),
        ((5, 3), "Conv1DTranspose", {"filters": 3}, {}),
        ((5, 5, 3), "Conv2DTranspose", {"filters": 3, "strides": 2}, {}),
        ((3, 3, 3, 2), "Conv3DTranspose", {"filters": 3}, {}),
        ((5, 3), "DepthwiseConv1D", {"depth_multiplier": 2}, {}),
        ((5, 5, 3), "DepthwiseConv2D", {"depth_multiplier": 3, "use_bias": False}, {}),
        ((5, 3), "SeparableConv1D", {"filters": 4}, {}),
        ((5, 5, 3), "SeparableConv2D", {"filters": 4, "depth_multiplier": 2}, {}),
    ],
)
def test_each_kind_of_layer(shape, kind, options, norm):
    size = {} if kind == "Dense" else {"kernel_size": 3}
    layer = getattr(layers, kind)(**options, **size, name="a")
    model = keras.Sequential([keras.Input(shape), layer, Norm(**norm, name="n")])
    if options.get("data_format") == "channels_first":
        try:
            model(np.zeros((1, *shape), "float32"))
        except tf.errors.UnimplementedError:
            pytest.skip("This version of Keras cannot run channels_first on this CPU.")
    folded = fold(model)
    assert (folded.fold_report.folded, len(folded.layers)) == ({"n": "a"}, 1)


def test_nested_shared_and_frozen_models(tmp_path):
    inner = keras.Input((4,))
    block = keras.Model(inner, Norm(name="n")(layers.Dense(4, name="d")(inner)), name="block")
    tower = keras.Sequential([block, layers.ReLU(), layers.Dense(4, name="last")], name="tower")
    head = keras.Sequential([Norm(name="first")], name="head")
    inputs = {"b": keras.Input((4,), name="b"), "a": keras.Input((4,), name="a")}
    a, b = head(tower(inputs["a"])), head(tower(inputs["b"]))
    model = keras.Model(inputs, {"sum": a + 2 * b, "a": a})
    block.trainable = False
    model.compile("sgd", lambda y, out: y - out)
    folded = fold(model)
    assert folded.fold_report.folded == {
        "tower/block/n": "tower/block/d",
        "head/first": "tower/last",
    }
    assert (norms(folded), len(folded.weights), len(folded.trainable_weights)) == (0, 4, 2)
    folded.save(tmp_path / "folded.keras")
    loaded = keras.saving.load_model(tmp_path / "folded.keras")
    np.testing.assert_equal(loaded.get_weights(), folded.get_weights())


def test_each_output_of_a_nested_model_is_told_apart():
    x = keras.Input((4,))
    inner = keras.Input((4,))
    heads = {name: layers.Dense(3, name=name)(inner) for name in "za"}
    two = keras.Model(inner, heads, name="two")(x)
    folded = fold(keras.Model(x, [Norm(name="n")(two["z"]), two["a"]]))
    assert folded.fold_report.folded == {"n": "two/z"}


def test_other_layers_keep_their_state():
    scaler = layers.Normalization()
    scaler.adapt(np.arange(12.0).reshape(3, 4))
    frozen = layers.LayerNormalization(trainable=False)
    stack = [scaler, layers.Lambda(lambda x: x * 3), frozen, layers.Dense(3), Norm()]
    assert norms(fold(keras.Sequential([keras.Input((4,)), *stack]))) == 0


def test_a_learnt_vocabulary_is_kept():
    lookup = layers.IntegerLookup(output_mode="count")
    lookup.adapt([2, 2, 0])
    stack = [keras.Input((5,), dtype="int64"), lookup, layers.Dense(3), Norm()]
    assert norms(fold(keras.Sequential(stack))) == 0


def test_a_mask_passes():
    x = keras.Input((5,), dtype="int32")
    y = Norm()(layers.Dense(3)(layers.Embedding(4, 3, mask_zero=True)(x)))
    assert norms(fold(keras.Model(x, layers.GlobalAveragePooling1D()(y) * 5))) == 0


class Block(keras.layers.Layer):
    def build(self, shape):
        self.norm = Norm(name="n")
        self.norm.build(shape)

    def call(self, x):
        return self.norm(x)


class Squared(layers.Dense):
    def call(self, x):
        return super().call(x) ** 2


@pytest.mark.parametrize(
    ("wire", "why"),
    [
        (lambda x, d, n: n(layers.Dense(4, "relu")(x)), "activation"),
        (lambda x, d, n: n(layers.ReLU()(d(x))), "(ReLU)"),
        (lambda x, d, n: n(y := d(x)) + y, "another consumer"),
        (lambda x, d, n: [n(y := d(x)), y], "another consumer, the output"),
        (lambda x, d, n: d(n(d(x))), "another consumer"),
        (lambda x, d, n: n(d(x)) + n(x), "the model's input"),
        (lambda x, d, n: n(d(x), training=True), "training=True"),
        (lambda x, d, n: keras.Sequential([d, n])(x, training=True), "training=True"),
        (lambda x, d, n: Norm(axis=1)(d(x)), "axis 1"),
        (lambda x, d, n: n(Squared(4)(x)), "(Squared)"),
        (lambda x, d, n: Block(name="block")(d(x)), "inside 'block'"),
    ],
)
def test_skips_and_reports(wire, why):
    x = keras.Input((4, 4))
    model = keras.Model(x, wire(x, layers.Dense(4), Norm()))
    with pytest.warns(match="Folded 0 of 1"):
        folded = fold(model)
    (reason,) = folded.fold_report.skipped.values()
    assert why in reason
    assert norms(folded) == 1


def test_refuses_what_has_no_graph():
    class Own(keras.Model):
        def call(self, x):
            return x

    with pytest.raises(TypeError, match="Sequential or Functional"):
        fold_batch_norm(Own())
    with pytest.raises(ValueError, match="no weights yet"):
        fold_batch_norm(keras.Sequential([layers.Dense(1), Norm()]))


def test_resnet_50():
    keras.utils.set_random_seed(0)
    model = keras.applications.ResNet50(
        weights=None, input_shape=(64, 64, 3), classifier_activation=None
    )
    folded = fold(model)
    assert (len(folded.fold_report.folded), norms(folded)) == (53, 0)
