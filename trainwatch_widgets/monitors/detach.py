"""Read a data set without moving it on, as it may be the one that is being trained on."""

import copy
import random
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import keras
import numpy as np
import tensorflow as tf

_IGNORE_OUTSIDE_STATE = 1
# Their place in a stream of shuffles, or their cache, lives in a resource that a copy would share.
_STATEFUL_STAGES = ("ShuffleDatasetV3", "RandomDatasetV2", "CacheDatasetV2")
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)


def dataset(original: tf.data.Dataset) -> tf.data.Dataset | None:
    """The same pipeline with shuffles and caches of its own; None if it cannot be copied."""
    try:
        serialised = tf.raw_ops.DatasetToGraphV2(
            input_dataset=tf.data.experimental.to_variant(original),
            external_state_policy=_IGNORE_OUTSIDE_STATE,
        )
        graph = tf.compat.v1.GraphDef.FromString(serialised.numpy())
        inputs = {i for node in graph.node if node.op in _STATEFUL_STAGES for i in node.input}
        for node in graph.node:
            if node.name in inputs and node.op == "Const":
                for handle in node.attr["value"].tensor.resource_handle_val:
                    handle.name = uuid.uuid4().hex  # a stage makes the resource it cannot find
        variant = tf.raw_ops.DatasetFromGraph(graph_def=graph.SerializeToString())
    except Exception:  # TensorFlow and protobuf each have their own ways to refuse
        return None
    return tf.data.experimental.from_variant(variant, original.element_spec)


def py_dataset(original: Any) -> Any:
    """A copy that shares the data, but not its counters or its own random generators."""
    twin = copy.copy(original)
    for name, value in vars(original).items():
        if isinstance(value, _GENERATORS):
            vars(twin)[name] = copy.deepcopy(value)
    return twin


@contextmanager
def random_streams(data: Any) -> Iterator[None]:
    """Put back Python's and NumPy's global streams, and those of the data's Keras layers."""
    python, numpy = random.getstate(), np.random.get_state()
    seeds = []
    for value in getattr(data, "__dict__", {}).values():
        if isinstance(value, keras.Layer):
            seeds += [(v, v.numpy()) for v in value.non_trainable_variables if v.shape == (2,)]
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        for variable, state in seeds:
            variable.assign(state)
