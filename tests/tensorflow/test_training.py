"""Every way of calling `fit`."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers as L

import trainwatch_widgets as tw
from tests.marks import long
from tests.tensorflow import reference
from tests.tensorflow.reference import check, compiled, data, fit, fresh, mlp, watched
from trainwatch_widgets.frameworks.tensorflow import private
from trainwatch_widgets.record import memory

X, Y = data(5)
NAMES = ["hidden", "out"]


class Clipping(keras.Sequential):
    traces = 0

    def train_step(self, data):
        Clipping.traces += 1
        x, y = data
        with tf.GradientTape() as tape:
            loss = self.compute_loss(x, y, self(x, training=True))
        gradients = tape.gradient(loss, self.trainable_variables)
        self.optimizer.apply([g * 1e-3 for g in gradients], self.trainable_variables)
        return {"loss": loss, "size": tf.shape(x)[0]}


def clipping(units=8):
    stack = [keras.Input((5,)), L.Dense(units, "relu", name="hidden"), L.Dense(3, name="out")]
    return compiled(Clipping(stack))


def test_a_custom_train_step_gives_the_gradient_before_its_own_changes():
    run = check(clipping, X, Y, NAMES)
    assert run.metric("size").values.tolist() == [8, 8, 4]
    assert "running_loss" not in run.metrics


class Gan(keras.Model):
    def __init__(self):
        super().__init__()
        self.maker = keras.Sequential([keras.Input((2,)), L.Dense(5, name="out")], name="maker")
        stack = [keras.Input((5,)), L.Dense(4, "relu", name="hidden"), L.Dense(1, name="out")]
        self.judge = keras.Sequential(stack, name="judge")
        self.seeds = keras.random.SeedGenerator(1)
        self.trackers = [keras.metrics.Mean(name) for name in ("d_loss", "g_loss")]
        self.d_optimizer, self.g_optimizer = (
            keras.optimizers.Adam(0.02),
            keras.optimizers.Adam(0.01),
        )
        self.built = True
        self.compile()

    def fakes(self, real):
        return self.maker(keras.random.normal((tf.shape(real)[0], 2), seed=self.seeds))

    def d_loss(self, real):
        fake = self.fakes(real)
        return tf.reduce_mean(tf.nn.softplus(self.judge(tf.concat([-real, fake], 0))))

    def train_step(self, real):
        with tf.GradientTape() as tape:
            d_loss = self.d_loss(real)
        weights = self.judge.trainable_weights
        self.d_optimizer.apply_gradients(zip(tape.gradient(d_loss, weights), weights, strict=True))
        with tf.GradientTape() as tape:
            g_loss = tf.reduce_mean(tf.nn.softplus(-self.judge(self.fakes(real))))
        weights = self.maker.trainable_weights
        self.g_optimizer.apply_gradients(zip(tape.gradient(g_loss, weights), weights, strict=True))
        for tracker, loss in zip(self.trackers, (d_loss, g_loss), strict=True):
            tracker.update_state(loss)
        return {tracker.name: tracker.result() for tracker in self.trackers}


def test_a_gan_with_two_optimizers():
    run = watched(Gan, X, batch_size=8, epochs=2)
    twin = fresh(Gan)
    with tf.GradientTape() as tape:
        loss = twin.d_loss(X[:8])
    gradient = tape.gradient(loss, twin.judge.layers[0].kernel)
    reference.assert_statistics(run, "gradient", "judge/hidden/kernel", [gradient])
    assert run.metric("d_loss").values[0] == pytest.approx(float(loss), rel=1e-5)
    own = run.metric("g_loss").values.reshape(2, 3).mean(1)
    np.testing.assert_allclose(own, run.metric("g_loss", per="epoch").values, rtol=1e-5)
    assert run.metric("learning_rate_2").values[0] == pytest.approx(0.01)
    assert (run.series("gradient", "maker/out") > 0).all()
    # Each network's output gradients are those of the loss that trains it.
    counts = run.to_dataframe().query("step == 0").set_index(["kind", "name"])["count"]
    assert counts["activation", "judge/out"] == 16 + 8
    assert counts["activation_gradient", "judge/out"] == 16
    assert counts["activation_gradient", "maker/out"] == 8 * 5


@pytest.mark.parametrize("option", ["jit_compile", "run_eagerly"])
def test_compiled_and_eager_steps(option):
    def build():
        # A bias here has a gradient of pure rounding error, which Adam would magnify.
        hidden = L.Dense(32, use_bias=option != "jit_compile", name="hidden")
        stack = [keras.Input((5,)), hidden, L.BatchNormalization(), L.ReLU()]
        stack += [L.Dropout(0.2 * (option == "run_eagerly")), L.Dense(3, name="out")]
        return compiled(keras.Sequential(stack), keras.optimizers.Adam(0.01), **{option: True})

    # On some processors XLA rounds the watched step differently, as docs/limits.md says.
    run = check(build, X, Y, ["out"], epochs=3, rounding=1e-6 * (option == "jit_compile"))
    assert run.series("update", "out/kernel", "abs_max")[0] == pytest.approx(0.01, rel=1e-3)


@pytest.mark.parametrize("every", [long(1), 5, "auto"])
def test_steps_per_execution_keeps_true_step_numbers(every):
    x, y = data(5, n=84)  # 11 batches: the last call of an epoch is short
    run = watched(lambda: mlp(steps_per_execution=4), x, y, every=every, epochs=2)
    single = tw.Watch(every=1)
    fit(fresh(mlp), x, y, epochs=2, callbacks=[single])
    assert run.metric("loss").steps.tolist() == list(range(22))
    np.testing.assert_allclose(run.metric("loss").values, single.run.metric("loss").values, 1e-5)
    assert (
        set(run.steps) >= {0, 1, 2, 4, 8, 16}
        if every == "auto"
        else run.steps.tolist() == [*range(0, 22, every)]
    )
    for kind in ("gradient", "update"):
        np.testing.assert_allclose(run.series(kind), single.run.series(kind)[run.steps], 1e-5)


class Batches(keras.utils.PyDataset):
    def __len__(self):
        return 3

    def __getitem__(self, i):
        return X[8 * i : 8 * i + 8], Y[8 * i : 8 * i + 8]


@pytest.mark.filterwarnings("ignore:Your input ran out of data")
@pytest.mark.parametrize(
    "source",
    [
        lambda: tf.data.Dataset.from_tensor_slices((X, Y)).batch(8),
        lambda: tf.data.Dataset.from_tensor_slices((X, Y)).batch(8).filter(lambda x, y: True),
        Batches,
        lambda: (Batches()[i] for i in range(3)),
    ],
    ids=["tf.data", "unknown length", "PyDataset", "generator"],
)
def test_sources_of_data(source):
    plain, model, watch = fresh(mlp), fresh(mlp), tw.Watch(every=2)
    fit(plain, source())
    fit(model, source(), callbacks=[watch])
    reference.assert_same_weights(plain, model)
    assert watch.run.metric("loss").steps.tolist() == [0, 1, 2]
    reference.assert_first_step(watch.run, fresh(mlp), NAMES, X[:8], Y[:8])


@pytest.mark.parametrize("argument", ["sample_weight", "class_weight"])
def test_weighted_samples(argument):
    weights = np.array([0.2, 1.0, 3.0], "float32")
    value = weights[Y] if argument == "sample_weight" else dict(enumerate(weights))
    run = watched(mlp, X, Y, **{argument: value})
    reference.assert_first_step(run, fresh(mlp), NAMES, X[:8], Y[:8], weights[Y[:8]])


def test_initial_epoch_and_a_schedule():
    schedule = keras.optimizers.schedules.ExponentialDecay(0.1, 1, 0.5)
    run = watched(lambda: mlp(keras.optimizers.SGD(schedule)), X, Y, initial_epoch=3, epochs=5)
    assert run.metric("loss").epochs.tolist() == [3, 3, 3, 4, 4, 4]
    np.testing.assert_allclose(run.metric("learning_rate").values, 0.1 * 0.5 ** np.arange(6), 1e-6)


def test_early_stopping_that_restores_weights():
    def train(callbacks):
        model = fresh(mlp)
        stop = keras.callbacks.EarlyStopping(
            "loss", min_delta=9, patience=2, restore_best_weights=True
        )
        fit(model, X, Y, epochs=20, callbacks=[*callbacks, stop])
        return model

    watch = tw.Watch(every=1)
    reference.assert_same_weights(train([]), model := train([watch]))
    assert len(watch.run.steps) == 3 * len(model.history.epoch) < 60


def test_one_watch_over_several_fits_traces_nothing_again():
    model, watch = clipping(), tw.Watch(every=2)
    fit(model, X, Y, epochs=2, callbacks=[watch])
    traces = Clipping.traces
    fit(model, X, Y, epochs=2, callbacks=[watch])
    assert Clipping.traces == traces
    assert watch.run.steps.tolist() == list(range(0, 12, 2))
    assert watch.run.metric("loss", per="epoch").steps.tolist() == [2, 5, 8, 11]


@pytest.mark.parametrize("budget", [memory.LEAST, 1 << 20], ids=["whole", "sampled"])
def test_the_step_is_traced_no_more_often_than_keras_would(monkeypatch, budget):
    monkeypatch.setattr(memory, "LEAST", budget)
    counts = []
    for callbacks in ([], [tw.Watch(every=2)]):
        before = Clipping.traces
        fit(clipping(1 << 14), X, Y, epochs=2, callbacks=callbacks)
        counts.append(Clipping.traces - before)
    assert counts[1] <= counts[0]
    is_sampled = callbacks[0].run.series("activation", "hidden", "estimated").any()
    assert is_sampled == (budget == 1 << 20)


def test_a_further_sampled_step_makes_no_function_and_reads_weights_in_two_operations(monkeypatch):
    model, watch, calls = mlp(), tw.Watch(every=1, rules=False), []

    def spy(name):
        original = getattr(private, name)
        monkeypatch.setattr(private, name, lambda *a, **k: calls.append(name) or original(*a, **k))

    for name in ("function_of_its_own", "Widened", "reader", "read", "execute"):
        spy(name)
    from_the_last = keras.callbacks.LambdaCallback(
        on_train_batch_begin=lambda batch, logs: calls.clear()
    )
    fit(model, *data(5, n=32), callbacks=[from_the_last, watch])
    assert calls == ["execute", "execute"]


def test_two_watches_on_one_fit():
    plain, model = fresh(mlp), fresh(mlp)
    first, second = tw.Watch(every=2, layers="hidden"), tw.Watch(every=3, layers="out")
    fit(plain, X, Y, epochs=3)
    fit(model, X, Y, epochs=3, callbacks=[first, second])
    reference.assert_same_weights(plain, model)
    assert (first.run.steps.tolist(), first.run.layers) == ([0, 2, 4, 6, 8], ["hidden"])
    assert (second.run.steps.tolist(), second.run.layers) == ([0, 3, 6], ["out"])
    for watch in (first, second):
        reference.assert_first_step(watch.run, fresh(mlp), watch.run.layers, X[:8], Y[:8])
