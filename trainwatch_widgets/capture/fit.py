"""Stands in for a model's train function, one call at a time."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from time import perf_counter
from typing import Any
from weakref import WeakValueDictionary

import keras
import numpy as np
import tensorflow as tf

from . import batches, private
from .driver import Driver
from .program import Eager, Graph
from .recorder import Recorder

# Callbacks on one model share one stand-in, and so one trace. They keep it alive.
_stand_ins: "WeakValueDictionary[int, StandIn]" = WeakValueDictionary()


def optimizers_of(model: Any) -> list[Any]:
    found = [
        model.optimizer,
        *keras.tree.flatten([v for v in vars(model).values() if _may_hold(v)]),
    ]
    return list({id(x): x for x in found if isinstance(x, keras.optimizers.Optimizer)}.values())


def _may_hold(value: Any) -> bool:
    return isinstance(value, keras.optimizers.Optimizer) or type(value) in (list, tuple)


class StandIn:
    """It sits on the model only from `on_train_batch_begin` until Keras calls it."""

    @classmethod
    def of(cls, model: Any) -> "StandIn":
        found = _stand_ins.get(id(model))
        if found is None or model.train_function not in (found, found._original):
            found = _stand_ins[id(model)] = cls(model)
        return found

    def __init__(self, model: Any) -> None:
        self._model = model
        self._original = getattr(model.train_function, "_original", model.train_function)
        self._enlisted: list[Recorder] = []
        self._history: Any = None
        self._driver: Driver | None = None
        self._spec: Any = None
        self._many: Any = None
        self._has_optionals = self._has_looped = False

    def enlist(self, recorder: Recorder) -> None:
        """Have the next call recorded."""
        state = vars(self._model)  # not setattr, whose tracking costs more than all else here
        if state.get("history") is not self._history:
            self._enlisted, self._history = [], state.get("history")
        if recorder not in self._enlisted:
            self._enlisted.append(recorder)
        state["train_function"] = self

    def withdraw(self) -> None:
        self._enlisted = []
        if self._model.train_function is self:
            vars(self._model)["train_function"] = self._original

    def __call__(self, iterator: Any) -> Any:
        if not hasattr(iterator, "element_spec"):  # another callback's `train_on_batch`
            return self._original(iterator)
        recorders = self._enlisted
        self.withdraw()
        # Another callback may have raised before an earlier `fit` got to call us.
        if not recorders or vars(self._model).get("history") is not self._history:
            return self._original(iterator)
        try:
            return self._execute(recorders, iterator)
        except (StopIteration, tf.errors.OutOfRangeError):  # the epoch's data has ended
            raise
        except BaseException as error:
            for recorder in recorders:
                recorder.end("failed" if isinstance(error, Exception) else "interrupted", error)
            raise

    def _execute(self, recorders: Sequence[Recorder], iterator: Any) -> Any:
        spec = iterator.element_spec
        if self._driver is None or (spec is not self._spec and self._is_bound_to(spec)):
            self._driver = self._build(spec)
        self._spec = spec
        driver, steps = self._driver, self._model.steps_per_execution
        if driver.program is None:
            return self._outside(driver, recorders, iterator, steps)
        done, logs = 0, None
        while done < steps:
            waits = [recorder.steps_until_sample(steps - done) for recorder in recorders]
            try:
                if min(waits) > 1 and self._can_loop(driver, iterator):
                    count, logs = self._loop(driver.program, recorders, iterator, min(waits))
                else:
                    due = [r for r, wait in zip(recorders, waits, strict=True) if not wait]
                    count, logs = 1, self._step(driver, recorders, due, next(iterator))
            except StopIteration:
                if not done:
                    raise
                break
            done += count
        return logs

    def _step(self, driver: Driver, recorders: Any, due: Any, data: Any) -> Any:
        batch = batches.without_optionals(data) if self._has_optionals else data
        return driver.step(recorders, due, batch, lambda: self._original([data]), (batch,), {})

    def _is_bound_to(self, spec: Any) -> bool:
        """Whether the program was made for data of another type than this."""
        return self._follows_spec and spec != self._spec

    @cached_property
    def _follows_spec(self) -> bool:
        """Whether Keras traces on the data set's spec. We trace on the same shapes as it does."""
        if not private.is_plain_train_function(self._original):
            return False
        return self._model.steps_per_execution > 1 or not private.traces_on_batch_shapes(
            self._original
        )

    def _build(self, spec: Any) -> Driver:
        model = self._model
        strategy = model.distribute_strategy
        specs = keras.tree.flatten(spec)
        self._has_optionals = any(isinstance(leaf, tf.OptionalSpec) for leaf in specs)
        self._many = None

        @tf.autograph.experimental.do_not_convert
        def step(data: Any) -> Any:
            return private.reduce_logs(strategy.run(model.train_step, args=(data,)), strategy)

        driver = Driver(None, [model], optimizers_of(model))
        if not private.is_plain_train_function(self._original):
            driver.blind.reason = "the model has a train function of its own, which we cannot open."
        elif model.run_eagerly or tf.config.functions_run_eagerly():
            driver.program = Eager(step, [model])
        else:
            specs = [batches.without_optionals(spec)] if self._follows_spec else None
            driver.program = Graph(step, [model], model.jit_compile, specs=specs)
        return driver

    def _outside(self, driver: Driver, recorders: Any, iterator: Any, steps: int) -> Any:
        optimizer = self._model.optimizer
        due = [recorder for recorder in recorders if recorder.steps_until_sample(steps) < steps]
        applied = private.batches_applied(optimizer) if steps > 1 and optimizer else None
        driver.blind.before(due)
        logs = self._original(iterator)
        if applied is not None:  # an epoch's last call may be short
            steps = min(private.batches_applied(optimizer) - applied, steps) or steps
        driver.blind.after(recorders, due, logs, steps)
        return logs

    def _can_loop(self, driver: Driver, iterator: Any) -> bool:
        """Whether unsampled steps can run inside one graph, as `steps_per_execution` asks."""
        program = driver.program
        if not isinstance(program, Graph) or not program.has_run or program.is_random:
            return False
        # TensorFlow can't feed several replicas from an Optional inside a loop.
        if self._many is None and self._model.distribute_strategy.num_replicas_in_sync == 1:
            self._many = False  # if the loop can't be built, steps run one by one
            with suppress(Exception):
                many = batches.many_steps(program.light)
                many.get_concrete_function(iterator, tf.constant(0))
                self._many, self._has_looped = many, False
        return bool(self._many)

    def _loop(self, program: Any, recorders: Any, iterator: Any, most: int) -> tuple[int, Any]:
        is_start_up, self._has_looped, started = not self._has_looped, True, perf_counter()
        logs, keyed = self._many(iterator, tf.constant(most))
        ((trace, rows),) = keyed.items()
        rows = np.array(rows)
        if not len(rows):
            raise StopIteration
        seconds, names = (perf_counter() - started) / len(rows), program.names(trace)
        for recorder in recorders:
            for values in rows:
                recorder.stepped(names, values, None, None, seconds, is_start_up)
        return len(rows), logs
