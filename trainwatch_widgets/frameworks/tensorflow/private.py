"""Every private name that this folder uses. tests/tensorflow/test_private.py checks each."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from types import FunctionType
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.compiler.tf2xla.ops.gen_xla_ops import xla_optimization_barrier
from tensorflow.core.function import trace_type
from tensorflow.python.eager.context import context
from tensorflow.python.eager.execute import execute
from tensorflow.python.eager.record import could_possibly_record
from tensorflow.python.ops.gen_resource_variable_ops import read_variable_op
from tensorflow.python.ops.resource_variable_ops import ResourceVariable

EagerTensor: Any = tf.__internal__.EagerTensor

_numbers = itertools.count()


def view(tensor: Any) -> np.ndarray:
    """An eager tensor's values, without the copy that `numpy()` makes."""
    return np.asarray(tensor._numpy())


def shape_of(tensor: Any) -> tuple[int, ...]:
    """An eager tensor's shape, ten times faster than through `shape`."""
    return tensor._shape_tuple()


def read(variable: Any) -> Any:
    """A variable's value, five times faster than through `read_value`.

    It shares the variable's buffer. The next update copies a buffer that is still held.
    """
    if type(variable) is not ResourceVariable:  # a distributed one has no single handle
        return tf.convert_to_tensor(variable)
    return read_variable_op(variable._handle, variable._dtype)


def reader(variables: Sequence[Any]) -> Callable[[], list[Any]]:
    """Gives a function that does `read` on them all: in one operation, if they share a device."""
    are_plain = all(type(variable) is ResourceVariable for variable in variables)
    if not are_plain or len({variable.device for variable in variables}) != 1:
        return lambda: [*map(read, variables)]
    handles = [variable._handle for variable in variables]
    kinds = (
        "N",
        len(handles),
        "dtypes",
        [variable._dtype.as_datatype_enum for variable in variables],
    )
    return lambda: execute(b"_ReadVariablesOp", len(handles), handles, kinds, context())


def function_of_its_own(body: Callable[..., Any], **options: Any) -> Any:
    """A tf.function. TensorFlow counts traces for each code object, and warns of too many."""

    def traced(*args: Any, **kwargs: Any) -> Any:
        return body(*args, **kwargs)

    traced.__code__ = traced.__code__.replace(co_name=f"traced_{next(_numbers)}")
    return tf.function(traced, autograph=False, **options)


class Widened:
    """A concrete function that also gives out some tensors of its graph, after its own outputs.

    It is a second function of the same graph, so no Python is traced for it.
    """

    def __init__(self, concrete: Any, tensors: Sequence[Any]) -> None:
        self._graph, kind = concrete.graph, concrete.function_type
        self._outputs = [*self._graph.outputs[: len(kind.flat_outputs)], *tensors]
        returned = trace_type.from_value((concrete.structured_outputs, [*tensors]))
        kind = type(kind)(kind.parameters.values(), kind.captures, return_annotation=returned)
        attributes = concrete.inference_fn.attributes
        self.concrete = self._with_outputs(concrete.from_func_graph, self._graph, kind, attributes)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Gives the function's own result, and a list of the tensors."""
        # Under a tape, TensorFlow builds a backward function from the graph's outputs.
        return self._with_outputs(self.concrete, *args, **kwargs)

    def _with_outputs(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        own = self._graph.outputs
        try:
            self._graph.outputs = self._outputs
            return function(*args, **kwargs)
        finally:
            self._graph.outputs = own


def call_flat(concrete: Any, tensors: Sequence[Any]) -> Sequence[Any]:
    """Run a concrete function on its flattened arguments, for its flattened outputs."""
    return concrete.inference_fn.call_flat(*tensors, *concrete.captured_inputs)


def optimise(concrete: Any, tensors: Sequence[Any]) -> None:
    """Do the slow part of a concrete function's first call, and do not run it.

    TensorFlow optimises and caches a graph before it checks the arguments' types. So this calls it
    with one of the wrong type.
    """
    first, *others = tensors
    wrong = tf.zeros((), tf.float64 if first.dtype == tf.float32 else tf.float32)
    with suppress(tf.errors.InvalidArgumentError):
        call_flat(concrete, [wrong, *others])


@cache
def optimises_without_running() -> bool:
    """Whether this TensorFlow refuses such a call before any of its operations has run."""
    calls, x = tf.Variable(0.0, trainable=False), tf.zeros(())
    function = function_of_its_own(lambda x: (calls.assign_add(1.0), x + 1))
    for _ in range(2):
        optimise(function.get_concrete_function(x), [x])
    return not calls.numpy()


def is_taping() -> bool:
    """Whether a GradientTape is open on this thread."""
    return could_possibly_record()


def has_logits(tensor: Any) -> bool:
    """Whether Keras's cross-entropies would read the logits behind this output."""
    return hasattr(tensor, "_keras_logits")


def carry(source: Any, target: Any) -> None:
    """Give a copy of a tensor the mask and the logits that Keras would find on the original."""
    for name in ("_keras_mask", "_keras_logits"):
        if hasattr(source, name):
            setattr(target, name, getattr(source, name))
    is_squashed = tf.is_symbolic_tensor(source) and source.op.type in ("Softmax", "Sigmoid")
    if is_squashed and not has_logits(source):
        target._keras_logits = source.op.inputs[0]


def in_xla() -> bool:
    return tf.__internal__.get_enclosing_xla_context() is not None


def behind_barrier(tensor: Any) -> Any:
    """The same values, which XLA treats as a new tensor. It runs only under XLA."""
    return tf.ensure_shape(xla_optimization_barrier([tensor])[0], tensor.shape)


def is_plain_train_function(function: Any) -> bool:
    """Whether Keras made this function, so that it does nothing but call `train_step`."""
    return getattr(function, "__module__", "") == "keras.src.backend.tensorflow.trainer"


def traces_on_batch_shapes(function: Any) -> bool:
    """Whether a train function fetches outside its graph, and so traces on each batch's shape."""
    return "get_next_as_optional" in function.__code__.co_names


def traces_in(function: Any) -> list[tf.Graph]:
    """The graphs of the tf.functions that a train function holds, as far as they are traced."""
    if isinstance(function, tf.types.experimental.PolymorphicFunction):
        return [concrete.graph for concrete in function._list_all_concrete_functions()]
    held = [cell.cell_contents for cell in getattr(function, "__closure__", None) or ()]
    kinds = FunctionType, tf.types.experimental.PolymorphicFunction
    inner = [one for one in held if isinstance(one, kinds)]
    return [graph for one in inner for graph in traces_in(one)]


def reduce_logs(logs: Any, strategy: Any) -> Any:
    from keras.src.backend.tensorflow.trainer import reduce_per_replica

    return reduce_per_replica(logs, strategy, reduction="auto")


def unwrap(function: Any) -> tuple[Callable[..., Any], dict[str, Any]]:
    """A tf.function's Python code, converted by AutoGraph if it would be, and its options."""
    code = function.python_function
    if function._autograph:
        autograph = tf.__internal__.autograph
        code = autograph.tf_convert(code, autograph.control_status_ctx(), user_requested=True)
    options = {
        "jit_compile": function._jit_compile,
        "reduce_retracing": function._reduce_retracing,
    }
    return code, options


def replica() -> int:
    """The number of the local replica that this thread runs."""
    context = tf.distribute.get_replica_context() if tf.distribute.has_strategy() else None
    return 0 if context is None else int(tf.get_static_value(context._replica_id) or 0)


def operation_types(graph: Any) -> Iterator[str]:
    """The type of every operation in a graph and in the functions that it calls."""
    yield from (operation.type for operation in graph.get_operations())
    for function in graph._functions.values():
        yield from (node.op for node in function.cached_definition.node_def)


def post(key: str, value: str) -> None:
    """Set a key that all workers of a cluster can read. It fails if the key is set already."""
    context().set_config_key_value(key, value)


def await_post(key: str, seconds: float) -> str:
    return context().get_config_key_value(key, timeout_in_ms=int(seconds * 1000))


def checkpoint_objects(reader: Any) -> list[Any]:
    """The objects that a TensorFlow checkpoint describes; none if it only has names."""
    from tensorflow.core.protobuf.trackable_object_graph_pb2 import TrackableObjectGraph

    key = "_CHECKPOINTABLE_OBJECT_GRAPH"
    if not reader.has_tensor(key):
        return []
    return list(TrackableObjectGraph.FromString(reader.get_tensor(key)).nodes)
