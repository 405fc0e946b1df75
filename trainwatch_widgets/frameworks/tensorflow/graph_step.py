"""A training step that is traced once, with taps. Sampled steps read more of the same graph."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import tensorflow as tf

from ...protocols.layout import Capture, Layout, Wanted, everything
from ...protocols.state import SavedState, Variable
from ...protocols.step import Scalars
from ...record.weight_copies import UNLIMITED, Limits
from ..keras.model import KerasModel
from ..keras.observed import observe
from ..keras.private import batch_counter
from ..keras.sampling import Sampling
from ..keras.tapped_step import CaptureError, StepOutcome, TappedStep
from ..keras.thinning import Thinned, thin
from . import private
from .direct_call import Arguments, DirectCall
from .earlier_traces import has_random_streams
from .rounding import hide_gradients_from_xla, safe_to_read
from .tensors import has_accelerator
from .variables import described

_MOST_SHAPES = 4096  # to remember


class _Function(NamedTuple):
    """One way to run a trace."""

    call: DirectCall
    thinned: Thinned | None = None  # of a full function


@dataclass(eq=False)
class _TracedStep:
    names: tuple[str, ...]  # of the scalars
    layout: Layout
    tensors: list[str]  # by Place. Names, since TensorFlow drops a trace that made variables
    functions: dict[Wanted | None, _Function] = field(default_factory=dict)


class GraphStep(TappedStep):
    """Each trace has a light function, which returns only the scalars. TensorFlow prunes the rest.

    A full function is the same graph with more outputs: the tensors of the wanted layers.
    """

    def __init__(
        self,
        step: Callable[..., Any],
        model: KerasModel,
        jit_compile: bool | None = None,
        reduce_retracing: bool = True,
        specs: Sequence[Any] | None = None,
        pooled: bool = False,
    ) -> None:
        """With `specs`, every batch runs the one trace made for them. `pooled` is as for eager."""
        self._was_called = False  # the newest step got as far as running its graph
        self._counts: list[Any] = []  # of each optimizer's batches; read only after an error
        self._saved = SavedState()  # likewise
        self.is_random = False  # then every step must run the same function
        self._step, self._model, self._jit = step, model, jit_compile
        self._relax, self._specs, self._pooled = reduce_retracing, specs, pooled
        self._light = private.function_of_its_own(
            self._tapped, reduce_retracing=reduce_retracing, jit_compile=jit_compile
        )
        self._traces: WeakKeyDictionary[tf.Graph, _TracedStep] = WeakKeyDictionary()
        self._concretes: dict[Hashable, Any] = {}  # by the signature of plain arguments
        self._made: Counter[Wanted | None] = Counter()  # how many traces have each function
        self._shapes: set[tuple[Wanted | None, Hashable]] = set()  # that each has run on
        self._limits: Limits = UNLIMITED  # of the newest sampled step

    def _tapped(self, *args: Any, **kwargs: Any) -> Any:
        # No name scope: Grappler orders operands by name, so other names would round differently.
        graph = tf.compat.v1.get_default_graph()
        step = observe(self._model, lambda: self._step(*args, **kwargs))
        layout, tensors = step.tensors()
        if self._jit and not has_accelerator():
            hide_gradients_from_xla(step.recording)
        names, vector = step.scalars(self._pooled)
        self.is_random |= not self._jit and has_random_streams(graph)
        readable = [safe_to_read(graph.capture(tensor)).name for tensor in tensors]
        self._traces[graph] = _TracedStep(names, layout, readable)
        return step.result, vector

    def light_for(self, spec: Any) -> tuple[Any, tuple[str, ...]]:
        """The light function for batches of this spec, and the names of its scalars."""
        concrete = self._light.get_concrete_function(spec)
        return concrete, self._traces[concrete.graph].names

    def _concrete_for(self, arguments: Arguments) -> Any:
        """The first trace also builds the model and the optimizer."""
        if concrete := self._concretes.get(arguments.signature) if arguments.are_plain else None:
            return concrete
        if self._specs and not self.has_run:
            self._light.get_concrete_function(*self._specs)
        concrete = self._light.get_concrete_function(*arguments.args, **arguments.kwargs)
        if arguments.are_plain and len(self._concretes) < _MOST_SHAPES:
            self._concretes[arguments.signature] = concrete
        return concrete

    def _function(self, concrete: Any, wanted: Wanted | None, batch: Any) -> _Function:
        """The light function, or with `wanted` a full one."""
        trace, graph = self._traces[concrete.graph], concrete.graph
        if found := trace.functions.get(wanted):
            needs_whole = self._limits is UNLIMITED and not self.is_random  # for a new monitor
            if not (needs_whole and found.thinned and found.thinned.cuts):
                return found
        if wanted is None:
            found = _Function(DirectCall(concrete))
        else:
            layout, backend = trace.layout.only(wanted), self._model.backend
            tensors = [graph.get_tensor_by_name(name) for name in trace.tensors]
            with graph.as_default():
                thinned, given = thin(backend, layout, tensors, self._limits, batch)
            found = _Function(DirectCall(concrete, given), thinned)
        self._made[wanted] += 1
        trace.functions[wanted] = found
        return found

    @property
    def has_run(self) -> bool:
        return bool(self._made)

    def is_ready(self, wanted: Wanted, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        if self.is_random or not self._made[wanted]:
            return True
        if not self._jit and (self._specs or (self._relax and self._made[wanted] > 1)):
            return True  # its trace takes any shape
        return (wanted, Arguments(args, kwargs).signature) in self._shapes

    def prepare(self, is_new: bool, is_sampled: bool) -> None:
        # A sampled step holds more tensors, which an accelerator may have no room for.
        self._counts = self._batch_counts() if is_new or (is_sampled and has_accelerator()) else []
        self._saved = SavedState(self._written_on_the_way() if self._counts else ())

    def _written_on_the_way(self) -> list[Variable]:
        """Moving averages, seeds, metrics and counts, which a step may change before it fails."""
        networks = self._model.networks
        found = [v for n in networks for v in (*n.non_trainable_variables, *n.metrics_variables)]
        found += [v for one in self._model.optimizers for v in one.variables if not v.shape]
        return [
            described(v) for v in found if not isinstance(v.value, tf.distribute.DistributedValues)
        ]

    def can_run_again(self, error: Exception, args: tuple[Any, ...]) -> bool:
        if not self._was_called:
            return True
        if self._pooled:
            return False  # the other workers are past this step's collectives
        is_suspect = isinstance(error, tf.errors.OpError) and bool(self._counts)
        if not is_suspect:
            return False
        # The count depends on no gradient, so it often moves before memory runs out.
        is_ours = isinstance(error, tf.errors.ResourceExhaustedError) and bool(self._saved.values)
        if not is_ours and [*map(int, self._counts)] != [*map(int, self._batch_counts())]:
            return False
        self._saved.restore()
        return True

    def _batch_counts(self) -> list[Any]:
        return [tf.convert_to_tensor(batch_counter(one).value) for one in self._model.optimizers]

    def run(
        self, sampling: Sampling | None, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> StepOutcome:
        arguments, made = Arguments(args, kwargs), self._made.total()
        self._was_called = False
        concrete = self._concrete_for(arguments)
        trace, before = self._traces[concrete.graph], {}
        if sampling:
            # XLA compiles only when it runs, and the workers of a cluster must keep in step.
            is_simple = not (self._jit or self._pooled or self.is_random)
            if not made and is_simple and sampling.leaves_steps_out:
                self._function(concrete, None, args).call.optimise_meanwhile(arguments)
            # Not in the graph: there, the step would wait for the reads, which stops some fusions.
            before = sampling.before(trace.layout.only(sampling.wanted))
            self._limits = sampling.limits
        # A second function would restart the random streams, so one serves every step and Watch.
        key = everything if self.is_random else sampling.wanted if sampling else None
        call, thinned = self._function(concrete, key, args)
        self._was_called = True
        result, (vector, *tensors) = call(arguments)
        capture, self._saved = None, SavedState()
        if sampling and thinned:
            try:
                named = thinned.restored(self._model.tensors, tensors)
                layout, after = thinned.layout, sampling.after(trace.layout.only(sampling.wanted))
                layout = layout.only(sampling.wanted) if self.is_random else layout
                capture = Capture(layout, named, before, after)
            except Exception as error:
                raise CaptureError(result) from error
        # XLA compiles for each new shape, even where the trace takes any.
        is_new_shape = (key, arguments.signature) not in self._shapes
        if is_new_shape and len(self._shapes) < _MOST_SHAPES:
            self._shapes.add((key, arguments.signature))
        compiled = self._made.total() > made or (is_new_shape and bool(self._jit))
        return StepOutcome(result, Scalars(trace.names, vector), capture, compiled)
