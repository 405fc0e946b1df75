"""The stand-in for a train function on JAX."""

from collections.abc import Sequence
from time import perf_counter
from typing import Any

import jax

from ...protocols.step import Step
from ...record.recorder import Recorder
from ...run.errors import log_failure
from ..keras import trainable
from ..keras.runner import Runner
from ..keras.stand_in import OWN_FUNCTION, StandIn
from . import private
from .private import State
from .rounding import NO_NORM
from .step import JaxStep, batch_of, length_of

_batch_of = jax.jit(batch_of)


class JaxStandIn(StandIn):
    _can_loop = True

    def enlist(self, recorder: Recorder, batch: int) -> None:
        network = self._network
        if private.is_synced(network) and not (batch and private.newest_state(network)[2]):
            private.offer_state(network)
        super().enlist(recorder, batch)

    def _execute(self, recorders: Sequence[Recorder], args: tuple[Any, ...]) -> Any:
        (state, iterator), steps = args, self._network.steps_per_execution
        runner = self._runner = self._runner or self._build(state)
        if not isinstance(runner.step, JaxStep):
            return self._outside(runner.weights_only, recorders, args)
        runner.step.pace.follow(recorders, steps)
        if steps == 1:
            return self._step(runner, recorders, state, next(iterator))
        batches, stack = private.next_batches(iterator, steps)
        if stack is not None:
            if length_of(stack) == steps and runner.step.is_compiled:  # Keras would scan it
                return self._in_stretches(runner, recorders, state, stack)
            batches = [_batch_of(stack, index) for index in range(length_of(stack))]
        for batch in batches:
            logs, state = self._step(runner, recorders, self._current(state), batch)
        return logs, state

    def _in_stretches(
        self, runner: Runner, recorders: Sequence[Recorder], state: State, stack: Any
    ) -> Any:
        """Run a stack of batches: those between two sampled steps in one call."""
        done, steps = 0, length_of(stack)
        while done < steps:
            state = self._current(state)
            free = min(recorder.steps_until_sample(steps - done) for recorder in recorders)
            span = range(done, done + free)
            if not (result := span and self._loop(runner, recorders, state, stack, span)):
                span = range(done, done + 1)
                place = {"stack": stack, "index": done} if self._can_loop else {}
                result = self._step(runner, recorders, state, _batch_of(stack, done), **place)
            (logs, state), done = result, span.stop
        return logs, state

    def _current(self, state: State) -> State:
        """A hook may have changed the variables since the last step."""
        network = self._network
        return private.state_in_variables(network) if private.is_synced(network) else state

    def _build(self, state: State) -> Runner:
        if not private.is_plain_train_function(self._original):
            return self._weights_only_runner(OWN_FUNCTION)
        if private.uses_nnx():
            return self._weights_only_runner(
                "we cannot see into a step while Keras's NNX mode is on."
            )
        if jax.process_count() > 1:
            # A sampled step is another program, and all processes have to run the same one.
            return self._weights_only_runner(
                "we cannot see into a step that runs on several JAX processes."
            )
        if trainable.has_changed(self._network):
            return self._weights_only_runner(trainable.STALE)
        return Runner(JaxStep(self._model, state), self._model)

    def _step(
        self, runner: Runner, recorders: Sequence[Recorder], state: State, batch: Any, **place: Any
    ) -> Any:
        def plain() -> Any:
            return self._plain(state, private.iterator_of(batch, self._network.steps_per_execution))

        due = [recorder for recorder in recorders if not recorder.steps_until_sample()]
        result = runner.run(recorders, due, batch, plain, (state, batch), place)
        if isinstance(runner.step, JaxStep) and runner.step.lacks_norms:
            for recorder in due:
                if recorder.pacer.every != 1:
                    recorder.store.notice(NO_NORM)
        return result

    def _plain(self, *args: Any) -> Any:
        return private.advance(self._network, self._original, *args)

    def _loop(
        self, runner: Runner, recorders: Sequence[Recorder], state: State, stack: Any, span: range
    ) -> Any:
        """Run these steps of a stack in one call, or give None if that cannot be done."""
        step = runner.step
        if not (isinstance(step, JaxStep) and step.traces and self._can_loop):
            return None
        started, traces = perf_counter(), step.traces
        try:
            result, rows = step.run_many(state, stack, span)
        except Exception as error:
            if not step.can_run_again(error, (state,)):
                raise
            log_failure("Running several steps in one call", error)
            self._can_loop = False  # if the fault is the user's, single steps will meet it too
            return None
        seconds = (perf_counter() - started) / len(span)
        for recorder in recorders:
            for scalars in rows:
                recorder.stepped(Step(scalars, seconds, is_start_up=step.traces > traces))
        return result
