"""Every private Keras and TensorFlow name we use. tests/capture/test_private.py checks them."""

from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf


def sublayers(layer: Any) -> list[Any]:
    return layer._flatten_layers(include_self=False, recursive=False)


def is_group(layer: Any) -> bool:
    """Whether this is a Sequential or Functional model, which only connects other layers."""
    return isinstance(layer, keras.Sequential | keras.Function)


def calls_of(layer: Any) -> list[tuple[list[Any], list[Any]]]:
    """The symbolic inputs and outputs of each use of a layer or operation in a model's graph."""
    return [(node.input_tensors, node.output_tensors) for node in layer._inbound_nodes]


def maker_of(symbolic: Any) -> tuple[Any, int]:
    """The layer or operation that made a symbolic tensor, and in which of its calls."""
    operation, call, _ = getattr(symbolic, "_keras_history", (None, 0, 0))
    return operation, call


def mask_of(tensor: Any) -> Any:
    return getattr(tensor, "_keras_mask", None)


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


def loss_weights(model: Any) -> Any:
    """The `loss_weights` that the model was compiled with."""
    found = getattr(getattr(model, "_compile_loss", None), "_user_loss_weights", None)
    return 1.0 if found is None else found


def batches_applied(optimizer: Any) -> int:
    """Unlike `iterations`, this also counts the steps that only accumulate."""
    return int(getattr(optimizer, "inner_optimizer", optimizer)._iterations.numpy())


def is_plain_train_function(function: Any) -> bool:
    """Whether Keras made this function, so that it does nothing but call `train_step`."""
    return getattr(function, "__module__", "") == "keras.src.backend.tensorflow.trainer"


def traces_on_batch_shapes(function: Any) -> bool:
    """Whether a train function fetches outside its graph, and so traces on each batch's shape."""
    return "get_next_as_optional" in function.__code__.co_names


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


def unconverted(function: Callable[..., Any]) -> Callable[..., Any]:
    """Have AutoGraph call a function as it is, with no effect on what that function calls."""
    function.autograph_info__ = None  # type: ignore[attr-defined]
    return function


def post(key: str, value: str) -> None:
    """Set a key that all workers of a cluster can read. It fails if the key is set already."""
    from tensorflow.python.eager.context import context

    context().set_config_key_value(key, value)


def await_post(key: str, seconds: float) -> str:
    from tensorflow.python.eager.context import context

    return context().get_config_key_value(key, timeout_in_ms=int(seconds * 1000))


def checkpoint_objects(reader: Any) -> list[Any]:
    """The objects that a TensorFlow checkpoint describes; none if it only has names."""
    from tensorflow.core.protobuf.trackable_object_graph_pb2 import TrackableObjectGraph

    key = "_CHECKPOINTABLE_OBJECT_GRAPH"
    if not reader.has_tensor(key):
        return []
    return list(TrackableObjectGraph.FromString(reader.get_tensor(key)).nodes)
