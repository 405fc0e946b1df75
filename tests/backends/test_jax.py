"""What only JAX has: a state that is passed along, XLA's rounding, and sharding."""

from functools import partial
from types import SimpleNamespace

import jax
import keras
import numpy as np
import pytest
from keras import layers as L

import trainwatch_widgets as tw
from tests.backends import cases
from tests.backends.architectures import adam, clipping, momentum, positioned, resnet
from tests.backends.cases import assert_agree, data, fit, fresh, mlp, watched
from trainwatch_widgets.frameworks.jax import pace, private, rounding, step, variables
from trainwatch_widgets.frameworks.keras.model import Owned

X, Y = data(5)


@pytest.fixture(scope="module")
def stock():
    return watched(mlp, X, Y)


class OwnStep(keras.Sequential):
    """The shape of step that Keras's guide teaches."""

    def loss_and_state(self, trainable, others, x, y):
        prediction, others = self.stateless_call(trainable, others, x, training=True)
        return self.loss(y, prediction), others

    def train_step(self, state, batch):
        trainable, others, slots, metrics = state
        differentiated = jax.value_and_grad(self.loss_and_state, has_aux=True)
        (loss, others), gradients = differentiated(trainable, others, *batch)
        trainable, slots = self.optimizer.stateless_apply(slots, gradients, trainable)
        return {"loss": loss}, (trainable, others, slots, metrics)


def test_a_step_of_its_own(stock):
    assert_agree(watched(partial(mlp, kind=OwnStep), X, Y), stock, 1e-5)


def test_on_a_gpu_one_program_trains_and_looks(stock, monkeypatch):
    monkeypatch.setattr(private, "platform_of", lambda _: "gpu")
    monkeypatch.delattr(step.JaxStep, "_look")
    assert_agree(watched(mlp, X, Y), stock, 1e-5)
    monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_deterministic_ops=true")
    assert rounding.is_repeatable([[X]])


def test_several_steps_in_one_call_round_as_they_would_unwatched(optimised):
    def build():
        stack = [L.Conv2D(8, 3), L.BatchNormalization(), L.ReLU(), L.GlobalAveragePooling2D()]
        model = keras.Sequential([keras.Input((6, 6, 2)), *stack, L.Dense(3)])
        return cases.compiled(model, keras.optimizers.SGD(0.1, 0.9), steps_per_execution=2)

    assert watched(build, *data(6, 6, 2, n=64), tw.Watch(every=5)).steps.tolist() == [0, 5]


def test_adam_rounds_as_it_would_unwatched_with_a_norm_for_every_step(optimised):
    run = watched(partial(resnet, adam), *data(8, 8, 3))
    assert run.metric("gradient_norm").steps.tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("build", "shape"),
    [(partial(resnet, clipping), (8, 8, 3)), (partial(positioned, momentum), (64, 128))],
    ids=["clipped convolutions", "positions with momentum"],
)
def test_the_norm_gives_way_where_it_would_change_the_rounding(optimised, build, shape):
    # Whether it would depends on the processor, so either outcome passes if the weights agree.
    fit(plain := fresh(build), *data(*shape))
    fit(model := fresh(build), *data(*shape), watch := tw.Watch(every=3))
    cases.assert_same_weights(model, plain)
    outcome = watch.run.metric("gradient_norm").steps.tolist(), watch.run.notices
    assert outcome in [([0, 3], [rounding.NO_NORM]), ([0, 1, 2, 3], [])]


@pytest.mark.parametrize("steps", [1, 2])
def test_a_trial_that_clips_nothing_proves_nothing(stock, steps):
    def build():
        return mlp(keras.optimizers.SGD(0.1, clipnorm=1e3), steps_per_execution=steps)

    run = watched(build, X, Y, notices=1)
    norms, expected = (one.metric("gradient_norm") for one in (run, stock))
    assert norms.steps.tolist() == [0, 3] and run.notices == [rounding.NO_NORM]
    np.testing.assert_allclose(norms.values, expected.values[[0, 3]], 1e-5)
    np.testing.assert_allclose(run.metric("loss").values, stock.metric("loss").values, 1e-5)


def test_a_side_effect_happens_once_a_step():
    class Counting(L.Layer):
        def call(self, x):
            jax.debug.callback(lambda x: seen.append(x), x)
            return x

    seen, stack = [], [keras.Input((5,)), Counting(), L.Dense(3)]
    fit(cases.compiled(keras.Sequential(stack)), X, Y, watch := tw.Watch(every=2))
    jax.effects_barrier()
    np.testing.assert_array_equal(np.concatenate(seen), X)
    assert np.isfinite(watch.run.series("activation_gradient", stack[2].name)).all()


class Unfinished:
    """A step's result that XLA computes only when it is waited for."""

    def __init__(self, running):
        self._running = running
        running.append(self)

    def is_ready(self):
        return self not in self._running

    def block_until_ready(self):
        del self._running[: self._running.index(self) + 1]


@pytest.mark.parametrize(
    ("seconds", "nbytes", "may_stop", "lead"),
    [
        (0.001, 8, False, 8),
        (0.012, 8, False, 4),
        (1, 8, False, 1),
        (0.001, 3 << 20, False, 2),
        (0.001, 8, True, 1),
    ],
)
def test_python_runs_further_ahead_only_of_short_steps(seconds, nbytes, may_stop, lead):
    running, leads, batch = [], [], np.empty(nbytes, np.uint8)
    recorder = SimpleNamespace(may_stop=may_stop, clock=lambda: seconds * len(leads))
    (paced := pace.Pace()).follow([recorder], 1)
    for _ in range(200):
        paced.launched(Unfinished(running), batch)
        leads.append(len(running))
    assert (max(leads[:64]), min(leads[64:]), max(leads[64:])) == (1, 1, lead)
    paced.catch_up()
    assert not running


@pytest.mark.parametrize("stop_on", [(), "non_finite"])
def test_stop_on_holds_python_to_one_step(monkeypatch, stop_on):
    seen = set()
    monkeypatch.setattr(pace.Pace, "launched", lambda self, *_: seen.add(self._is_strict))
    fit(mlp(), X, Y, tw.Watch(stop_on=stop_on, audit=False))
    assert seen == {bool(stop_on)}


def model_parallel():
    mesh = keras.distribution.DeviceMesh(
        (2, 2), ["batch", "model"], keras.distribution.list_devices()
    )
    layouts = keras.distribution.LayoutMap(mesh)
    layouts["hidden/kernel"], layouts["out/kernel"] = (None, "model"), ("model", None)
    return keras.distribution.ModelParallel(layout_map=layouts, batch_dim_name="batch")


@pytest.mark.parametrize("distribution", [keras.distribution.DataParallel, model_parallel])
def test_sharded_over_four_devices(stock, distribution):
    spoiled = np.concatenate([X, X])
    spoiled[42, 1] = np.nan
    with distribution().scope():
        run = watched(mlp, X, Y, tw.Watch(every=3, probe=X[:8]))
        fit(model := fresh(mlp), spoiled, np.tile(Y, 2), watch := tw.Watch(every=100))
    assert len(model.weights[0].value.sharding.device_set) == 4
    assert_agree(run, stock, 1e-4)
    np.testing.assert_allclose(run.activity("hidden").channels, stock.activity("hidden").channels)
    (finding,) = [one for one in watch.run.findings if one.kind == "non_finite"]
    assert (finding.step, finding.evidence["examples"]) == (5, [2])


def test_wrap_says_what_to_do_instead():
    with pytest.raises(ValueError, match="train_step"):
        tw.Watch().wrap(lambda state, batch: state, model := mlp(), model.optimizer)


def test_each_private_name():
    """If this fails, a name has moved: see frameworks/jax/private.py."""

    class InMidEpoch(keras.callbacks.Callback):
        def on_train_batch_begin(self, batch, logs=None):
            if batch == 2:
                assert not private.is_synced(model)
                state = private.newest_state(model)
                assert [*map(len, state)] == [*map(len, private.variables_of(model))]
                private.sync(model)
                assert private.is_synced(model) and model.optimizer.iterations.numpy() == 2
                seen.append(private.state_in_variables(model)[0][0] is model.weights[0].value)

    model, seen = mlp(), []
    fit(model, X, Y, InMidEpoch())
    assert seen == [True] and not private.uses_nnx()
    assert private.is_plain_train_function(model.train_function)
    assert private.platform_of(model.weights[0].value) == "cpu"
    assert private.next_batches(private.iterator_of("batch", 2), 2) == (["batch"], None)
    printing = jax.make_jaxpr(lambda x: jax.debug.print("{}", x))(1.0)
    assert [*map(private.only_shows, printing.effects)] == [True]
    assert private.without_result_names(printing.jaxpr).result_paths is None


def test_a_change_of_trainable_that_keras_ignores_is_ignored_under_a_watch():
    def two_fits(callbacks):
        keras.utils.set_random_seed(0)
        first, second = (keras.layers.Dense(4) for _ in range(2))
        model, x = keras.Sequential([keras.Input((4,)), first, second]), np.eye(4, dtype="float32")
        first.trainable = False
        model.compile("sgd", "mse")
        model.fit(x, x, verbose=0, shuffle=False)
        first.trainable, second.trainable = True, False
        model.fit(x, x, verbose=0, shuffle=False, callbacks=callbacks)
        return model.get_weights()

    with pytest.warns(RuntimeWarning, match="Compile the model again"):
        watched = two_fits([tw.Watch()])
    np.testing.assert_equal(watched, two_fits([]))


def test_reading_the_trained_weights_copies_no_large_frozen_one():
    model = keras.Sequential([keras.Input((128,)), L.Dense(128, trainable=False), L.Dense(3)])
    owned = [Owned(weight, "layer", False) for weight in model.weights]
    frozen, *others = variables.described(model, owned)

    def large():
        return sum(array.shape == (128, 128) for array in jax.live_arrays())

    before, values = large(), [one.read() for one in others]
    assert large() == before
    np.testing.assert_equal([*map(np.array, [frozen.read(), *values])], model.get_weights())
