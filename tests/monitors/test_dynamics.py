"""The monitors of sampled steps, against a plain loop that does the same training."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import trainwatch_widgets as tw
from tests.monitors.small import L
from trainwatch_widgets.monitors import GradientSNR, SignFlips, WeightSNR
from trainwatch_widgets.monitors.spacing import Spacing

STEPS, RATE = 6, 0.5
NAMES = ["table/embeddings", "dead/kernel", "dead/bias", "out/kernel", "out/bias"]
RNG = np.random.default_rng(0)
X, Y = RNG.integers(0, 30, (STEPS * 8, 3)), RNG.normal(size=(STEPS * 8, 1)).astype("float32")


def build(rate=RATE):
    keras.utils.set_random_seed(1)
    tokens = L.Input((3,), dtype="int32")
    flat = L.Flatten()(L.Embedding(40, 4, name="table")(tokens))
    dead = L.Dense(2, "relu", bias_initializer=keras.initializers.Constant(-50), name="dead")(flat)
    model = keras.Model(tokens, L.Dense(1, name="out")(L.Concatenate()([flat, dead])))
    model.compile(keras.optimizers.SGD(rate), "mse")
    return model


@pytest.fixture(scope="module")
def run():
    watch = tw.Watch(every=1, monitors=[GradientSNR(), WeightSNR(), SignFlips()])
    build().fit(X, Y, batch_size=8, epochs=2, shuffle=False, verbose=0, callbacks=[watch])
    return watch.run


@pytest.fixture(scope="module")
def plain():
    """For each weight: its values before every step and after the last, and its gradients."""
    model = build()
    weights, gradients = [model.get_weights()], []
    for step in range(2 * STEPS):
        at = slice(step % STEPS * 8, step % STEPS * 8 + 8)
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(X[at]) - Y[at]) ** 2)
        found = [tf.convert_to_tensor(g) for g in tape.gradient(loss, model.trainable_weights)]
        for weight, gradient in zip(model.trainable_weights, found, strict=True):
            weight.assign_sub(RATE * gradient)
        gradients.append(found)
        weights.append(model.get_weights())
    return [
        [np.array(history, float).reshape(len(history), -1) for history in zip(*each, strict=True)]
        for each in (weights, gradients)
    ]


@pytest.mark.parametrize("epoch", [0, 1])
def test_gradient_snr(run, plain, epoch):
    record, end = run.record("gradient_snr"), (epoch + 1) * STEPS
    assert record.about["weights"] == NAMES

    def figures(weights, gradients):
        mean = np.linalg.norm(gradients[end - STEPS : end].mean(0))
        std = np.linalg.norm(gradients[end - STEPS : end].std(0, ddof=1))
        size = np.linalg.norm(weights[end])
        return [mean / std if std else np.nan, mean / size, std / size]

    each = np.array([figures(*pair) for pair in zip(*plain, strict=True)])
    total = figures(*map(np.hstack, plain))
    for i, name in enumerate(["snr", "mean", "std"]):
        np.testing.assert_allclose(record[name][epoch], each[:, i], rtol=1e-3)
        assert record[f"total_{name}"][epoch] == pytest.approx(total[i], rel=1e-3)
    assert np.isnan(record["snr"][epoch]).tolist() == [False, True, True, False, False]


def test_weight_snr(run, plain):
    record = run.record("weight_snr")
    for i, history in enumerate(plain[0]):
        values = history[STEPS:-1]
        moving = values[:, np.ptp(values, 0) > 0]
        decibels = 10 * np.log10((moving.mean(0) / moving.std(0, ddof=1)) ** 2)
        counts = np.histogram(decibels.clip(-40, 160), record["edges"][1])[0]
        np.testing.assert_array_equal(record["counts"][1, i], counts)
        assert record["constant"][1, i] == values.shape[1] - moving.shape[1]
        median = np.median(decibels) if decibels.size else np.nan
        np.testing.assert_allclose(record["median"][1, i], median, atol=1e-2)


def test_sign_flips(run, plain):
    record = run.record("sign_flips")
    counts = np.array([(w[1:] * w[:-1] < 0).sum(1) for w in plain[0]]).T
    sizes = np.array([w.shape[1] for w in plain[0]])
    assert counts.sum() > 20
    np.testing.assert_array_equal(record["count"], counts)
    np.testing.assert_allclose(record["share"], counts / sizes, rtol=1e-6)
    np.testing.assert_array_equal(record["total_count"], counts.sum(1))
    np.testing.assert_allclose(record["total_share"], counts.sum(1) / sizes.sum())


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_gradient_snr_at_extreme_sizes_and_past_a_skipped_step(scale):
    model = keras.Sequential([L.Input((5,)), L.Dense(1, use_bias=False, name="d")])
    optimizer, watch = (
        keras.optimizers.SGD(0.0),
        tw.Watch(every=1, monitors=GradientSNR(), rules=False),
    )
    inputs = (np.random.default_rng(1).normal(1, 1, (7, 1, 5)) * scale).astype("float32")

    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(model(x))
        tape.gradient(loss, model.trainable_weights)
        return loss

    step = watch.wrap(step, model, optimizer)
    for x in [*inputs[:3], inputs[0] * np.inf, *inputs[3:]]:
        step(x)
    watch.finish()
    record, wide = watch.run.record("gradient_snr"), inputs.astype(float)
    expected = np.linalg.norm(wide.mean(0)) / np.linalg.norm(wide.std(0, ddof=1))
    assert record["total_snr"] == pytest.approx([expected], rel=1e-6)
    assert (record["samples"].tolist(), record["non_finite"].tolist()) == ([[7]], [[1]])


def test_an_snr_gets_its_samples_when_the_watch_takes_few():
    watch = tw.Watch(every="epoch", monitors=GradientSNR(samples=4))
    build(0.01).fit(X, Y, batch_size=2, epochs=2, verbose=0, callbacks=[watch])
    assert watch.run.record("gradient_snr")["samples"][:, 0].tolist() == [4, 4]
    assert watch.run.steps.tolist() == [0, 24]


@pytest.mark.parametrize(("length", "known"), [(1000, True), (1000, False), (17, True), (3, True)])
def test_samples_spread_over_the_epoch(length, known):
    spacing, taken = Spacing(), []
    for step in range(2 * length):
        if spacing.is_due(step):
            taken.append(step)
            spacing.took(step, 16, length if known else None)
        if step == length - 1:
            spacing.end(step)
    first, second = [s for s in taken if s < length], [s for s in taken if s >= length]
    assert len(second) == min(16, length)
    assert np.diff([*second, 2 * length]).max() <= -(-length // 16)
    assert len(second) <= len(first) <= 32
    assert first[-1] >= 0.6 * length
