"""The stand-in for a train function on TensorFlow."""

from collections.abc import Sequence
from functools import cached_property
from time import perf_counter
from typing import Any

import keras
import tensorflow as tf

from ...protocols.step import Scalars, Step
from ...record.recorder import Recorder
from ...run.errors import attempt, describe, log_failure
from ..keras.eager_step import EagerStep
from ..keras.runner import Runner
from ..keras.stand_in import OWN_FUNCTION, StandIn
from ..keras.trainable import trainable_in
from . import private
from .earlier_traces import KeptTrace, why_only_keras_can_go_on
from .graph_step import GraphStep
from .many_steps import many_steps, without_optionals

_KEPT = "trainwatch_trace"


class TensorFlowStandIn(StandIn):
    END_OF_DATA = (StopIteration, tf.errors.OutOfRangeError)

    _spec: Any = None
    _many: Any = None
    _names: tuple[str, ...] = ()  # of the scalars that it gives
    _has_optionals = _has_looped = False

    @property
    def _holds_streams(self) -> bool:
        """Whether the streams of `tf.random` belong to our function, which then has to stay."""
        step = self._runner and self._runner.step
        return isinstance(step, GraphStep) and step.is_random

    def _step_aside(self) -> None:
        if not self._holds_streams:
            super()._step_aside()
        elif self._network.train_function is self._original:
            vars(self._network)["train_function"] = self

    def _unwatched(self, *args: object) -> object:
        return self._execute((), args) if self._holds_streams else super()._unwatched(*args)

    def _execute(self, recorders: Sequence[Recorder], args: tuple[Any, ...]) -> Any:
        (iterator,) = args
        if not hasattr(iterator, "element_spec"):  # not a call of `fit`'s
            return self._original(iterator)
        spec = iterator.element_spec
        if self._runner is None or (spec is not self._spec and self._is_bound_to(spec)):
            self._runner = self._build(spec)
        self._spec = spec
        runner, steps = self._runner, self._network.steps_per_execution
        if runner.step is None:
            return self._outside(runner.weights_only, recorders, args)
        done, logs = 0, None
        while done < steps:
            waits = [recorder.steps_until_sample(steps - done) for recorder in recorders]
            try:
                if min(waits, default=0) > 1 and self._can_loop(runner, iterator):
                    count, logs = self._loop(recorders, iterator, min(waits))
                else:
                    due = [r for r, wait in zip(recorders, waits, strict=True) if not wait]
                    count, logs = 1, self._step(runner, recorders, due, next(iterator))
            except StopIteration:
                if not done:
                    raise
                break
            done += count
        return logs

    def _step(
        self, runner: Runner, recorders: Sequence[Recorder], due: Sequence[Recorder], data: Any
    ) -> Any:
        batch = without_optionals(data) if self._has_optionals else data
        return runner.run(recorders, due, batch, lambda: self._original([data]), (batch,), {})

    def _is_bound_to(self, spec: Any) -> bool:
        """Whether the step was traced for data of another type than this."""
        return self._follows_spec and spec != self._spec

    @cached_property
    def _follows_spec(self) -> bool:
        """Whether Keras traces on the data set's spec. We trace on the same shapes as it does."""
        if not private.is_plain_train_function(self._original):
            return False
        return self._network.steps_per_execution > 1 or not private.traces_on_batch_shapes(
            self._original
        )

    def _build(self, spec: Any) -> Runner:
        self._many = None
        self._has_optionals = any(isinstance(x, tf.OptionalSpec) for x in keras.tree.flatten(spec))
        if not private.is_plain_train_function(self._original):
            return self._weights_only_runner(OWN_FUNCTION)
        try:
            if reason := why_only_keras_can_go_on(self._network, self._original):
                return self._weights_only_runner(reason)
            kept, trainable = vars(self._original).get(_KEPT), trainable_in(self._network)
            if kept is None or kept.trainable == trainable or kept.spec != spec:
                kept = vars(self._original)[_KEPT] = KeptTrace(
                    self._tapped_step(spec), spec, trainable
                )
            return Runner(kept.step, self._model)
        except Exception as error:
            log_failure("Tracing the step", error)
            return self._weights_only_runner(f"capture failed with {describe(error)}")

    def _tapped_step(self, spec: Any) -> EagerStep | GraphStep:
        network, strategy = self._network, self._network.distribute_strategy

        @tf.autograph.experimental.do_not_convert
        def step(data: Any) -> Any:
            return private.reduce_logs(strategy.run(network.train_step, args=(data,)), strategy)

        if network.run_eagerly or tf.config.functions_run_eagerly():
            return EagerStep(step, self._model)
        specs = [without_optionals(spec)] if self._follows_spec else None
        return GraphStep(step, self._model, network.jit_compile, specs=specs)

    def _can_loop(self, runner: Runner, iterator: Any) -> bool:
        """Whether unsampled steps can run inside one graph, as `steps_per_execution` asks."""
        graph = runner.step
        if not isinstance(graph, GraphStep) or not graph.has_run or graph.is_random:
            return False
        # TensorFlow can't feed several replicas from an Optional inside a loop.
        if self._many is None and self._network.distribute_strategy.num_replicas_in_sync == 1:
            many: Any = False  # if the loop can't be built, steps run one by one
            with attempt("Tracing several steps as one graph"):
                light, self._names = graph.light_for(without_optionals(iterator.element_spec))
                built = many_steps(light)
                built.get_concrete_function(iterator, tf.constant(0))
                many = built
            self._many, self._has_looped = many, False
        return bool(self._many)

    def _loop(self, recorders: Sequence[Recorder], iterator: Any, most: int) -> tuple[int, Any]:
        is_start_up, self._has_looped, started = not self._has_looped, True, perf_counter()
        logs, rows = self._many(iterator, tf.constant(most))
        if not (count := len(rows)):
            raise StopIteration
        tensors = self._model.tensors
        rows = tf.unstack(rows) if tensors.is_on_device(rows) else tensors.to_numpy(rows)
        seconds, names = (perf_counter() - started) / count, self._names
        for recorder in recorders:
            for values in rows:
                recorder.stepped(Step(Scalars(names, values), seconds, is_start_up=is_start_up))
        return count, logs
