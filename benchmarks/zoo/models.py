"""Small models. Each builder maps an input to the features that the set-up's head reads."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf
from keras import layers, ops

Body = Callable[[Any], Any]


def normal(std: float) -> keras.Initializer:
    return keras.initializers.RandomNormal(stddev=std)


def op(name: str, function: Body) -> Callable[[], layers.Layer]:
    return lambda: layers.Lambda(function, output_shape=lambda shape: shape, name=name)


def chain(*parts: Callable[[], Body] | Body) -> Body:
    """Bodies one after another. A part with no arguments makes a layer."""

    def body(x: Any) -> Any:
        for part in parts:
            x = part()(x) if part.__code__.co_argcount == 0 else part(x)
        return x

    return body


def mlp(
    widths: Sequence[int] = (64, 64, 64),
    activation: str | None = "relu",
    *,
    std: float | None = None,
    init: Any = "glorot_uniform",
    bias: Mapping[int, float] | None = None,
    norm: bool = False,
    dropout: float = 0.0,
    name: str = "dense",
    **options: Any,
) -> Body:
    def body(x: Any) -> Any:
        for i, width in enumerate(widths):
            x = layers.Dense(
                width,
                None if norm else activation,
                kernel_initializer=normal(std) if std else init,
                bias_initializer=keras.initializers.Constant((bias or {}).get(i, 0.0)),
                name=f"{name}{i}",
                **options,
            )(x)
            if norm:
                x = layers.BatchNormalization(momentum=0.9, name=f"{name}_norm{i}")(x)
                x = layers.Activation(activation, name=f"{name}_act{i}")(x)
            if dropout:
                x = layers.Dropout(dropout, name=f"{name}_drop{i}")(x)
        return x

    return body


def cnn(
    filters: Sequence[int] = (8, 16),
    activation: str = "relu",
    *,
    std: float | None = None,
    init: Any = "glorot_uniform",
    bias: Mapping[int, float] | None = None,
    norm: bool = False,
) -> Body:
    def body(x: Any) -> Any:
        for i, count in enumerate(filters):
            x = layers.Conv2D(
                count,
                3,
                padding="same",
                activation=None if norm else activation,
                kernel_initializer=normal(std) if std else init,
                bias_initializer=keras.initializers.Constant((bias or {}).get(i, 0.0)),
                name=f"conv{i}",
            )(x)
            if norm:
                x = layers.BatchNormalization(momentum=0.9, name=f"norm{i}")(x)
                x = layers.Activation(activation, name=f"act{i}")(x)
            if i == 0:
                x = layers.MaxPooling2D(name="pool")(x)
        return layers.Flatten(name="flatten")(x)

    return body


class Scale(layers.Layer):
    """A learned factor for each channel, as in ConvNeXt and ReZero."""

    def __init__(self, start: float, **options: Any) -> None:
        super().__init__(**options)
        self.start = start

    def build(self, shape: Sequence[int]) -> None:
        self.gamma = self.add_weight(shape[-1:], keras.initializers.Constant(self.start))

    def call(self, x: Any) -> Any:
        return x * self.gamma


def residual(blocks: int, *, init: Any = "he_normal", last: Any = None, end: Any = None) -> Body:
    """`last` initialises each branch's last kernel, and `end(name)` makes a layer to follow it."""

    def body(x: Any) -> Any:
        x = layers.Dense(32, name="stem")(x)
        for i in range(blocks):
            y = layers.Dense(32, "relu", kernel_initializer=init, name=f"block{i}_in")(x)
            y = layers.Dense(32, kernel_initializer=last or init, name=f"block{i}_out")(y)
            x = layers.Add(name=f"block{i}_add")([x, end(f"block{i}_end")(y) if end else y])
        return x

    return body


def recurrent(cell: type, units: int = 32, both_ways: bool = False, **options: Any) -> Body:
    def body(x: Any) -> Any:
        if both_ways:
            return layers.Bidirectional(cell(units, **options), name="rnn")(x)
        return cell(units, name="rnn", **options)(x)

    return body


def embedding(tokens: int, width: int = 16, **options: Any) -> Body:
    return lambda x: layers.Embedding(tokens, width, name="embedding", **options)(x)


def flatten(x: Any) -> Any:
    return layers.Flatten(name="flatten")(x)


class Positions(layers.Layer):
    def build(self, shape: Sequence[int]) -> None:
        self.table = self.add_weight(shape[1:], normal(0.1), name="table")

    def call(self, x: Any) -> Any:
        return x + self.table


def transformer(
    blocks: int = 1, norm: str | None = "before", activation: str = "gelu", std: float | None = None
) -> Body:
    def branch(x: Any, name: str, inner: Body) -> Any:
        y = layers.LayerNormalization(name=f"{name}_norm")(x) if norm == "before" else x
        x = layers.Add(name=f"{name}_add")([x, inner(y)])
        return layers.LayerNormalization(name=f"{name}_norm")(x) if norm == "after" else x

    def body(x: Any) -> Any:
        x = Positions(name="positions")(layers.Dense(24, name="project")(x))
        for i in range(blocks):
            attend = layers.MultiHeadAttention(2, 12, name=f"block{i}_attention")
            x = branch(x, f"block{i}_a", lambda y, attend=attend: attend(y, y))
            wide = mlp([48], activation, std=std, name=f"block{i}_in")
            x = branch(
                x, f"block{i}_b", chain(wide, mlp([24], None, std=std, name=f"block{i}_out"))
            )
        return flatten(x)

    return body


class Gan(keras.Model):
    """A generator and a discriminator, each with its own optimizer."""

    def __init__(self, generator: keras.Model, optimizer: Callable[[], keras.Optimizer]) -> None:
        super().__init__()
        self.generator = generator
        self.discriminator = keras.Sequential(
            [
                keras.Input(generator.output_shape[1:]),
                layers.Dense(64, "leaky_relu", name="hidden"),
                layers.Dense(1, name="verdict"),
            ],
            name="discriminator",
        )
        self.noise = keras.random.SeedGenerator()
        self.tracker = keras.metrics.Mean(name="g_loss")
        self.g_optimizer, self.d_optimizer = optimizer(), optimizer()
        self.built = True
        self.compile()

    def draw(self, count: Any) -> Any:
        return self.generator(keras.random.normal((count, 16), seed=self.noise))

    def train_step(self, batch: Any) -> dict[str, Any]:
        real = batch[0]
        with tf.GradientTape(persistent=True) as tape:
            fake = self.discriminator(self.draw(ops.shape(real)[0]))
            d_loss = ops.mean(ops.softplus(fake) + ops.softplus(-self.discriminator(real)))
            g_loss = ops.mean(ops.softplus(-fake))
        parts = [
            (self.d_optimizer, d_loss, self.discriminator.trainable_weights),
            (self.g_optimizer, g_loss, self.generator.trainable_weights),
        ]
        gradients = [tape.gradient(loss, weights) for _, loss, weights in parts]
        for (optimizer, _, weights), found in zip(parts, gradients, strict=True):
            optimizer.apply(found, weights)
        self.tracker.update_state(g_loss)
        return {"g_loss": self.tracker.result()}
