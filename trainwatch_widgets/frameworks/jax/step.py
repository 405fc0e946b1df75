"""The model's `train_step`, compiled to train and give its scalars, or to give its tensors."""

import itertools
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import keras
import numpy as np

from ...protocols.layout import Capture, Layout, Wanted
from ...protocols.step import Scalars
from ...protocols.tensors import Array
from ...record.memory import LEAST
from ...record.weight_copies import UNLIMITED, Limits, Values
from ..keras import layers, optimizers
from ..keras.model import KerasModel
from ..keras.observed import Observed
from ..keras.private import batch_counter
from ..keras.sampling import Sampling
from ..keras.tapped_step import CaptureError, StepOutcome, TappedStep
from ..keras.thinning import Thinned, thin
from . import private
from .pace import Pace
from .private import State
from .rounding import Program, TrainingPrograms, is_repeatable
from .tensors import TENSORS
from .traced import Tapped, signature_of
from .variables import places_in_state

_MOST_SHAPES = 4096  # to remember
_NORM = "gradient_norm"
_MOST_COPIED = LEAST // 4  # bytes of state, for a trial or for a step that donates nothing

_numbers = itertools.count()

# A compiled function's outputs are keyed by the number of their trace, which is how a call learns
# which description fits it.
Keyed = dict[int, Any]


@dataclass(frozen=True, eq=False)
class _Description:
    """What Python has to know about the outputs of one trace."""

    names: tuple[str, ...]  # of the scalars
    thinned: Thinned
    places: dict[str, tuple[int, int]]  # of each weight in the state

    def weights_in(self, state: State) -> dict[str, Array]:
        return {name: state[part][i] for name, (part, i) in self.places.items()}


class JaxStep(TappedStep):
    """Its arguments are the state and a batch, and its result is the logs and the new state.

    A batch that Keras would have run in a loop comes with the keywords `stack` and `index`.
    """

    def __init__(self, model: KerasModel, state: State) -> None:
        network = self._network = model.networks[0]
        self.is_compiled = bool(network.jit_compile) and not network.run_eagerly
        self.traces = 0
        self.lacks_norms = False  # some steps have been trained without the gradient's norm
        self.tapped = Tapped(network.train_step)
        self.pace = Pace()
        self._model = model
        self._descriptions: dict[int, _Description] = {}
        self._shapes: set[tuple[Wanted, Hashable]] = set()  # that each full function has run on
        self._options: dict[str, Any] = {}
        if keras.distribution.distribution() is not None:  # the state stays laid out as it is
            self._options["out_shardings"] = None, jax.tree.map(lambda x: x.sharding, state), None
        self._has_room_for_state = sum(x.nbytes for x in jax.tree.leaves(state)) <= _MOST_COPIED
        self._light = self._programs(partial(self._step, None), self._must_match)
        self._many = self._programs(self._steps, lambda x, y: self._must_match(x, batch_of(y, 0)))
        self._full: dict[Wanted, Callable[..., Any]] = {}
        self._looks: dict[Wanted, Callable[..., Any]] = {}
        self._weights = layers.layout_of(layers.walk(model.networks))
        self._thins: set[Wanted] = set()  # the programs that give out samples of tensors
        self._limits: Limits = UNLIMITED  # for a trace that is made during this step

    def is_ready(self, wanted: Wanted, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        is_first = not self.is_compiled or not (wanted in self._full or wanted in self._looks)
        return is_first or (wanted, signature_of(args[1])) in self._shapes

    def prepare(self, is_new: bool, is_sampled: bool) -> None:
        if is_sampled:  # so that the sample's time is its own
            self.pace.catch_up()

    def run(
        self, sampling: Sampling | None, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> StepOutcome:
        traces = self.traces
        if sampling is None:
            (logs, state, scalars), capture = self._train(*args, **kwargs), None
        else:
            logs, state, scalars, capture = self._sample(sampling, *args, **kwargs)
        self.pace.launched(scalars.values, args[1])
        return StepOutcome((logs, state), scalars, capture, self.traces > traces)

    def can_run_again(self, error: Exception, args: tuple[Any, ...]) -> bool:
        return self.is_compiled and not any(x.is_deleted() for x in jax.tree.leaves(args[0]))

    def _train(
        self, state: State, batch: Any, stack: Any = None, index: int = 0
    ) -> tuple[Any, State, Scalars]:
        if stack is not None:  # XLA rounds a step differently inside a loop
            logs, state, rows = self._train_in_loop(state, stack, index, index + 1)
            return logs, state, rows[0]
        logs, state, keyed = private.advance(self._network, self._light, state, batch)
        ((number, vector),) = keyed.items()
        return logs, state, Scalars(self._described(number).names, vector)

    def _sample(
        self, sampling: Sampling, state: State, batch: Any, **place: Any
    ) -> tuple[Any, State, Scalars, Capture]:
        wanted = sampling.wanted
        before = sampling.before(self._weights.only(wanted))
        self._limits = sampling.limits
        if wanted in self._thins and self._limits is UNLIMITED:
            self._thins.remove(wanted)  # a monitor has been added, and needs whole tensors
            self._shapes = {one for one in self._shapes if one[0] is not wanted}
            for programs in (self._looks, self._full):
                programs.pop(wanted, None)
        if self._should_look_first(wanted, state, batch):
            logs, state, scalars, capture = self._look_and_train(
                wanted, state, batch, before, **place
            )
        else:
            logs, state, scalars, capture = private.advance(
                self._network, self.sampled, wanted, state, batch
            )
        try:
            TENSORS.wait(after := sampling.after(capture.layout))
        except Exception as error:
            raise CaptureError((logs, state)) from error
        return logs, state, scalars, replace(capture, before=before, after=after)

    def _should_look_first(self, wanted: Wanted, state: State, batch: Any) -> bool:
        """XLA rounds a step differently once it has to give out its tensors.

        And a program that does both holds the old state beside the new one.
        """
        if (wanted, signature_of(batch)) in self._shapes:
            return wanted in self._looks and not self.tapped.effects
        if self.is_compiled and not self._has_room_for_state:
            self.trace(state, batch)
            return not self.tapped.effects
        return self._must_match(state, batch)

    def _must_match(self, state: State, batch: Any) -> bool:
        """Whether to spend extra passes on rounding as Keras does. They would repeat an effect."""
        if not (self.is_compiled and is_repeatable(state)):
            return False
        self.trace(state, batch)
        return not self.tapped.effects

    def _programs(self, step: Program, must_match: Callable[[State, Any], bool]) -> Program:
        if not self.is_compiled:
            return step
        pair = [self._jit(partial(step, norm=norm), donate_argnums=0) for norm in (True, False)]
        return TrainingPrograms(
            pair[0], pair[1], must_match, self._shows_clipping, self._has_room_for_state
        )

    def _shows_clipping(self, keyed: Keyed) -> bool:
        """How an optimizer rounds its own norm shows only on a step that it clips."""
        ((number, vectors),) = keyed.items()
        names = self._described(number).names
        norm = np.asarray(vectors)[..., names.index(_NORM)].max() if _NORM in names else np.inf
        inner = optimizers.innermost(self._model.optimizers)
        return all(norm > limit for one in inner if (limit := one.clipnorm or one.global_clipnorm))

    def trace(self, state: State, batch: Any) -> None:
        """Learn the step's effects without running it."""
        jax.eval_shape(lambda *args: self.tapped.traced(*args)[0], state, batch)

    def _look_and_train(
        self, wanted: Wanted, state: State, batch: Any, before: Values, **place: Any
    ) -> tuple[Any, State, Scalars, Capture]:
        if wanted not in self._looks:
            self._looks[wanted] = jax.jit(partial(self._look, wanted))
        ((number, (vector, tensors)),) = self._looks[wanted](state, batch).items()
        described = self._described(number)
        TENSORS.wait((tensors, before))  # a device that has no room for them says so here
        tensors = described.thinned.restored(TENSORS, tensors)
        self._note_shape(wanted, batch)
        logs, state, scalars = self._train(state, batch, **place)
        if _NORM in described.names and _NORM not in scalars.names:
            norm, self.lacks_norms = vector[described.names.index(_NORM)], True
            scalars = Scalars((*scalars.names, _NORM), jnp.append(scalars.values, norm))
        return logs, state, scalars, Capture(described.thinned.layout, tensors)

    def _look(self, wanted: Wanted, state: State, batch: Any) -> Keyed:
        """With no state among its outputs, XLA drops the update from it."""
        ((number, (vector, tensors, _)),) = self._step(wanted, state, batch)[2].items()
        return {number: (vector, tensors)}

    def _note_shape(self, wanted: Wanted, batch: Any) -> None:
        if len(self._shapes) < _MOST_SHAPES:
            self._shapes.add((wanted, signature_of(batch)))

    def sampled(
        self, wanted: Wanted, state: State, batch: Any
    ) -> tuple[Any, State, Scalars, Capture]:
        """Train and capture in one program. The old state is not donated, to keep its weights."""
        if wanted not in self._full:
            self._full[wanted] = self._jit(partial(self._step, wanted))
        logs, new, keyed = self._full[wanted](state, batch)
        ((number, (vector, tensors, after)),) = keyed.items()
        TENSORS.wait(vector)  # a device that has no room for it says so here
        self._note_shape(wanted, batch)
        described = self._described(number)
        tensors = described.thinned.restored(TENSORS, tensors)
        capture = Capture(described.thinned.layout, tensors, described.weights_in(state), after)
        return logs, new, Scalars(described.names, vector), capture

    def run_many(self, state: State, stack: Any, span: range) -> tuple[Any, list[Scalars]]:
        """Unsampled steps in one compiled loop. Gives the result, and each step's scalars."""
        logs, state, rows = self._train_in_loop(state, stack, span.start, span.stop)
        self.pace.launched(rows[-1].values, stack)
        return (logs, state), rows

    def _train_in_loop(
        self, state: State, stack: Any, start: int, stop: int
    ) -> tuple[Any, State, list[Scalars]]:
        logs, state, keyed = private.advance(self._network, self._many, state, stack, start, stop)
        ((number, vectors),) = keyed.items()
        names = self._described(number).names
        return logs, state, [Scalars(names, one) for one in vectors[start:stop]]

    def _jit(self, function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
        return jax.jit(function, **self._options, **options) if self.is_compiled else function

    def _described(self, number: int) -> _Description:
        return self._descriptions[number] if self.is_compiled else self._descriptions.pop(number)

    def _steps(
        self, state: State, stack: Any, start: int, stop: int, norm: bool
    ) -> tuple[Any, State, Keyed]:
        """Keras's scan, with bounds that are arguments: XLA keeps it a loop even for one step."""
        traced_once = jax.jit(lambda state, i: self._step(None, state, batch_of(stack, i), norm))

        def step(i: int, carried: Any) -> Any:
            logs, state, keyed = traced_once(carried[0], i)
            return state, jax.tree.map(lambda rows, x: rows.at[i].set(x), carried[1], (logs, keyed))

        shapes = traced_once.eval_shape(state, start)[::2]
        blank = jax.tree.map(lambda x: jnp.zeros((length_of(stack), *x.shape), x.dtype), shapes)
        state, (logs, keyed) = jax.lax.fori_loop(start, stop, step, (state, blank))
        return batch_of(logs, stop - 1), state, jax.tree.map(list, keyed)

    def _step(
        self, wanted: Wanted | None, state: State, batch: Any, norm: bool = True
    ) -> tuple[Any, State, Keyed]:
        if self.is_compiled:
            self.traces += 1
            (logs, new), recording = self.tapped.traced(state, batch)
        else:
            (logs, new), recording = self.tapped.eagerly(state, batch, outputs=wanted is not None)
        try:
            places = places_in_state(self._network)
            counts = (self._counts(one, places) for one in (state, new))
            observed = Observed(logs, recording, self._model, *counts)
            return logs, new, self._keyed(wanted, observed, new, places, norm)
        except Exception as error:
            if self.is_compiled:
                raise
            raise CaptureError(private.advance(self._network, lambda: (logs, new))) from error

    def _keyed(
        self,
        wanted: Wanted | None,
        observed: Observed,
        state: State,
        places: dict[int, tuple[int, int]],
        norm: bool,
    ) -> Keyed:
        (names, vector), number = observed.scalars(norm=norm), next(_numbers)
        if wanted is None:
            self._descriptions[number] = _Description(names, Thinned(Layout(), (), {}), {})
            return {number: vector}
        layout, tensors = observed.tensors()
        layout = layout.only(wanted)
        thinned, given = thin(self._model.backend, layout, tensors, self._limits)
        if thinned.cuts:
            self._thins.add(wanted)
        weights = {w.name: places[id(w.variable)] for w in layout.weights}
        described = self._descriptions[number] = _Description(names, thinned, weights)
        # The new weights are given out a second time, since the next step donates the state.
        # A sampled step of training reads them from the state, and so needs none.
        after = described.weights_in(state) if self._limits is UNLIMITED else {}
        return {number: (vector, given, after)}

    def _counts(self, state: State, places: dict[int, tuple[int, int]]) -> dict[int, Array]:
        """How many updates each optimizer has made, by its id."""
        counts = {}
        for optimizer in optimizers.innermost(self._model.optimizers):
            if place := places.get(id(counter := batch_counter(optimizer))):
                with keras.StatelessScope([(counter, state[place[0]][place[1]])]):
                    counts[id(optimizer)] = keras.ops.convert_to_tensor(optimizer.iterations)
        return counts


def length_of(stack: Any) -> int:
    return len(jax.tree.leaves(stack)[0])


def batch_of(stack: Any, index: int) -> Any:
    return jax.tree.map(lambda x: x[index], stack)
