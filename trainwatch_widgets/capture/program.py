"""A training step, run so that it also hands over its scalars and, when asked, its tensors."""

import itertools
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from . import private, scalars
from .harvest import harvest, read, weights_only
from .layout import Capture, Layout
from .taps import Recording

# Which layers to capture, by name. It must be hashable: there is one function for each.
Wanted = Callable[[str], bool]

# These draw from a stream that belongs to the function they were built into.
_RANDOM = ("Random", "TruncatedNormal", "Multinomial", "CandidateSampler", "SampleDistorted")

_numbers = itertools.count()


class Stepped(NamedTuple):
    result: Any  # what the step returned
    names: tuple[str, ...]
    scalars: Any  # a vector, in the order of `names`
    capture: Capture | None = None


class CaptureError(Exception):
    """An eager step was applied, but what it computed could not be collected."""

    def __init__(self, result: Any) -> None:
        self.result = result


def everything(_: str) -> bool:
    return True


def _scalars(
    recording: Recording, result: Any, models: Sequence[Any], weigh: Any
) -> tuple[tuple[str, ...], Any]:
    metrics = {metric.name for metric, _ in recording.running}
    for metric in (metric for model in models for metric in model.metrics):
        if type(metric) is keras.metrics.Mean:
            continue  # unless its result was taken, a log of the same name is the step's own
        metrics |= {metric.name, *(inner.name for inner in getattr(metric, "metrics", ()))}
    found = scalars.collect(recording, result, metrics)
    found |= weigh(recording, result, found) if weigh else {}
    return tuple(found), scalars.pack(found)


class Eager:
    """A step that runs as plain Python, with the taps in place each time."""

    traces = 0
    weigh: Any = None  # in a cluster, adds the scalars that say how the others are pooled

    def __init__(self, step: Callable[..., Any], models: Sequence[Any]) -> None:
        self._step, self._models = step, models

    def is_ready(self, wanted: Wanted, args: Any) -> bool:
        return True

    def run(self, wanted: Wanted | None, /, *args: Any, **kwargs: Any) -> Stepped:
        before = {}
        with suppress(Exception):  # it fails again after the step, and is reported then
            before = read(weights_only(self._models).only(wanted)) if wanted else {}
        with Recording(outputs=wanted is not None) as recording:
            result = self._step(*args, **kwargs)
        try:
            names, vector = _scalars(recording, result, self._models, self.weigh)
            if wanted is None:
                return Stepped(result, names, vector)
            layout, tensors = harvest(recording, self._models)
            layout = layout.only(wanted)
            return Stepped(result, names, vector, Capture(layout, tensors, before, read(layout)))
        except Exception as error:
            raise CaptureError(result) from error


@dataclass(frozen=True, eq=False)
class _Trace:
    names: tuple[str, ...]
    layout: Layout


class Graph:
    """A step that is traced once, with taps, and then called from two thin functions.

    The light one returns only the scalars, so TensorFlow prunes all else from it. The full one
    also returns the tensors and reads the weights. Outputs are keyed by the number of their trace,
    which is how a call learns which Python description fits it.
    """

    def __init__(
        self,
        step: Callable[..., Any],
        models: Sequence[Any],
        jit_compile: bool | None = None,
        reduce_retracing: bool = True,
        specs: Sequence[Any] | None = None,
    ) -> None:
        """With `specs`, every batch runs the one trace made for them."""
        self.traces = 0  # goes up whenever a call had to build something
        self.failed_to_trace = False
        self.weigh: Any = None  # as for Eager
        self.is_random = False  # so every step must run the same function
        self._step, self._models, self._jit = step, models, jit_compile
        self._relax, self._specs = reduce_retracing, specs
        self._traces: dict[int, _Trace] = {}
        self._layouts: dict[int, tuple[tuple[str, ...], Layout, list[int]]] = {}
        self._full: dict[Wanted, Any] = {}
        self._shapes: set[Any] = set()
        self.inner = self._function(self._tapped)
        self.light = self._function(self._light, jit_compile)

    def _function(self, body: Callable[..., Any], jit_compile: bool | None = None) -> Any:
        def traced(*args: Any, **kwargs: Any) -> Any:
            self.traces += 1
            try:
                return body(*args, **kwargs)
            except Exception:
                self.failed_to_trace = True
                raise

        # TensorFlow counts traces for each code object, and would warn of ours as one function's.
        traced.__code__ = traced.__code__.replace(co_name=f"traced_{next(_numbers)}")
        options = {"reduce_retracing": self._relax, "jit_compile": jit_compile}
        return tf.function(traced, autograph=False, **options)

    def _tapped(self, *args: Any, **kwargs: Any) -> Any:
        with Recording() as recording:
            result = self._step(*args, **kwargs)
        names, vector = _scalars(recording, result, self._models, self.weigh)
        layout, tensors = harvest(recording, self._models)
        types = set(private.operation_types(tf.compat.v1.get_default_graph()))
        self.is_random |= not self._jit and any(
            word in kind and "Stateless" not in kind for kind in types for word in _RANDOM
        )
        number = next(_numbers)
        self._traces[number] = _Trace(names, layout)
        return result, {number: (vector, tensors)}

    def _light(self, *args: Any, **kwargs: Any) -> Any:
        result, keyed = self.inner(*args, **kwargs)
        return result, {number: vector for number, (vector, _) in keyed.items()}

    def _build_full(self, wanted: Wanted) -> Any:
        def full(*args: Any, **kwargs: Any) -> Any:
            (traced,) = self.inner.get_concrete_function(*args, **kwargs).structured_outputs[1]
            layout = self._traces[traced].layout.only(wanted)
            places = layout.places()

            def chosen(*args: Any, **kwargs: Any) -> Any:
                result, keyed = self.inner(*args, **kwargs)
                vector, tensors = keyed[traced]
                return result, [vector, *(tensors[place] for place in places)]

            # Only the step itself is compiled: anything more in XLA's cluster changes its rounding.
            step = self._function(chosen, jit_compile=True) if self._jit else chosen
            before = read(layout)
            result, outputs = step(*args, **kwargs)
            number = next(_numbers)
            self._layouts[number] = (self._traces[traced].names, layout, places)
            return result, {number: [*outputs, *before.values(), *read(layout).values()]}

        return self._function(full)

    def prepare(self, *args: Any, **kwargs: Any) -> None:
        """Trace the step, without running it."""
        if self._specs:
            self.inner.get_concrete_function(*self._specs)
            self.light.get_concrete_function(*self._specs)
        else:
            self.inner.get_concrete_function(*args, **kwargs)

    @property
    def has_run(self) -> bool:
        return bool(self._traces)

    def names(self, trace: int) -> tuple[str, ...]:
        return self._traces[trace].names

    def is_ready(self, wanted: Wanted, args: Any) -> bool:
        """Whether sampling this batch would cost no more than sampling earlier ones did."""
        full = self._full.get(wanted)
        if full is None:
            return True
        takes_any_shape = self._specs or (self._relax and full.experimental_get_tracing_count() > 1)
        if takes_any_shape and not self._jit:
            return True
        return (wanted, _shapes(args)) in self._shapes

    def run(self, wanted: Wanted | None, /, *args: Any, **kwargs: Any) -> Stepped:
        """Run one step; with `wanted`, capture those layers."""
        if not self._traces:
            self.prepare(*args, **kwargs)
        if wanted is None and not self.is_random:
            result, keyed = self.light(*args, **kwargs)
            ((number, vector),) = keyed.items()
            return Stepped(result, self._traces[number].names, vector)
        key = everything if self.is_random or wanted is None else wanted
        if key not in self._full:
            self._full[key] = self._build_full(key)
            if self._specs:
                self._full[key].get_concrete_function(*self._specs)
        traces = self.traces
        result, keyed = self._full[key](*args, **kwargs)
        if self.traces > traces or self._jit:
            self._shapes.add((wanted, _shapes(args)))
        ((number, (vector, *outputs)),) = keyed.items()
        names, layout, places = self._layouts[number]
        rest = iter(outputs)
        tensors = dict(zip(places, rest, strict=False))
        before, after = ({w.name: next(rest) for w in layout.weights} for _ in range(2))
        capture = Capture(layout, tensors, before, after) if wanted else None
        return Stepped(result, names, vector, capture)


def _shapes(args: Any) -> tuple[str, ...]:
    return tuple(str(getattr(leaf, "shape", None)) for leaf in keras.tree.flatten(args))
