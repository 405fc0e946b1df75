import json
import math

import keras
import numpy as np
import pytest
import tensorflow as tf

from trainwatch_widgets.training import Schedule, ScheduleVariable

BETA = Schedule(("constant", 2, 10, 0.5), ("linear", 10, 20, 0, 1e-3), ("log", 20, 50, 1e-3, 1))


@pytest.mark.parametrize(
    ("epoch", "value"),
    [
        (-5, 0.5),
        (2, 0.5),
        (9.9, 0.5),
        (10, 0),
        (15, 5e-4),
        (20, 1e-3),
        (30, 1e-2),
        (50, 1),
        (1e9, 1),
    ],
)
def test_values(epoch, value):
    assert BETA(epoch) == pytest.approx(value, rel=1e-12)


def test_log_segments_match_numpy_at_any_sign_and_size():
    for ends in [(-1e-4, -10), (1e300, 1e-300), (1e-200, 1e-250)]:
        schedule = Schedule(("log", 0, 8, *ends))
        np.testing.assert_allclose([schedule(e) for e in range(9)], np.geomspace(*ends, 9), 1e-10)


def test_plain_data_round_trip():
    plain = json.loads(json.dumps(BETA.to_dict()))
    assert Schedule(plain) == Schedule(plain["segments"]) == Schedule(*plain["segments"]) == BETA
    assert Schedule({"kind": "linear", "start": 0, "end": 4, "from": 0, "to": 1})(1) == 0.25
    assert Schedule(("constant", 0, 1, 2)) != BETA


@pytest.mark.parametrize(
    ("segments", "message"),
    [
        ([], "at least one"),
        ([("constant", 0, 5, 1), ("constant", 6, 9, 1)], "gap from 5 to 6"),
        ([("constant", 0, 5, 1), ("constant", 4, 9, 1)], "out of order"),
        ([("constant", 0, 5, 1), ("constant", 7, 9, 1), ("constant", 5, 7, 1)], "out of order"),
        ([("linear", 5, 5, 0, 1)], "end after it starts"),
        ([("log", 0, 5, 0, 1)], "zero"),
        ([("log", 0, 5, -1, 1)], "zero"),
        ([("linaer", 0, 5, 0, 1)], "Did you mean 'linear'"),
        ([("linear", 0, 5, 1)], "finite numbers"),
        ([("linear", 0, 5, 0, math.nan)], "finite numbers"),
        ([("linear", 0, 5, "0", 1)], "finite numbers"),
        ([{"kind": "constant", "start": 0, "end": 1, "val": 1}], "needs the keys"),
        ([3], "A segment is"),
    ],
)
def test_refuses(segments, message):
    with pytest.raises(ValueError, match=message):
        Schedule(*segments)


class Penalty(keras.layers.Layer):
    def build(self, shape):
        self.beta = self.add_weight(shape=(), initializer="zeros", trainable=False, name="beta")

    def call(self, x):
        self.add_loss(self.beta * 1.0)
        return x


def test_compiled_step_sees_the_value_and_batch_norm_is_left_alone(data):
    norm, penalty = keras.layers.BatchNormalization(), Penalty()
    model = keras.Sequential([keras.Input((4,)), norm, penalty])
    model.compile(keras.optimizers.SGD(0.0), lambda y, out: 0 * keras.ops.sum(out, -1))
    callback = ScheduleVariable(lambda m: m.layers[-1].beta, Schedule(("linear", 0, 4, 1, 3)))
    logs = model.fit(*data, epochs=6, initial_epoch=1, verbose=0, callbacks=[callback]).history
    assert logs["beta"] == logs["loss"] == [1.5, 2, 2.5, 3, 3]
    assert not norm.beta.numpy().any()


def test_schedules_the_learning_rate_either_way(model, data):
    schedule = Schedule(("linear", 0, 2, 0.5, 0))
    model.fit(
        *data, epochs=2, verbose=0, callbacks=[keras.callbacks.LearningRateScheduler(schedule)]
    )
    assert model.optimizer.learning_rate == 0.25
    callback = ScheduleVariable(model.optimizer.learning_rate, schedule.to_dict())
    logs = model.fit(*data, epochs=3, verbose=0, callbacks=[callback]).history
    assert logs["learning_rate"] == [0.5, 0.25, 0]


def test_sets_several_variables_of_any_shape():
    strengths, bits = keras.Variable(np.zeros(3, "float32")), tf.Variable(0)
    ScheduleVariable([strengths, bits], lambda epoch: epoch + 0.75).on_epoch_begin(2)
    assert strengths.numpy().tolist() == [2.75] * 3
    assert bits.numpy() == 3


@pytest.mark.parametrize("target", ["beta", 0.5, [], keras.layers.ReLU()])
def test_takes_only_variables(target):
    with pytest.raises(TypeError, match="the variable itself"):
        ScheduleVariable(target, BETA)


def test_warns_of_a_trainable_variable_and_of_a_taken_name(model, data):
    callback = ScheduleVariable(model.layers[0].bias, BETA, name="loss")
    with pytest.warns(match="another 'loss'"), pytest.warns(match="is trainable"):
        history = model.fit(*data, verbose=0, callbacks=[callback])
    assert history.history["loss"] != [0.5]


def test_refuses_a_value_that_is_not_finite():
    with pytest.raises(ValueError, match="epoch 3 has nan"):
        ScheduleVariable(tf.Variable(0.0), lambda epoch: math.nan).on_epoch_begin(3)
