"""Several steps inside one graph, as `steps_per_execution` asks."""

from typing import Any

import keras
import tensorflow as tf


def without_optionals(data: Any) -> Any:
    """Keras passes an absent input through tf.data as an empty Optional."""
    absent = (tf.experimental.Optional, tf.OptionalSpec)
    return keras.tree.map_structure(lambda x: None if isinstance(x, absent) else x, data)


def many_steps(light: Any) -> Any:
    """A function that runs the concrete function `light` on up to `most` batches in one graph.

    It returns the last step's logs, and a row of scalars for each step that had data.
    """

    def many(iterator: Any, most: Any) -> Any:
        logs, vector = light.structured_outputs

        def body(count: Any, _: Any, logs: Any, rows: Any) -> Any:
            def step() -> Any:
                logs, vector = light(without_optionals(following.get_value()))
                return count + 1, True, logs, rows.write(count, vector)

            following = iterator.get_next_as_optional()
            return tf.cond(following.has_value(), step, lambda: (count, False, logs, rows))

        shapes = tf.nest.map_structure(lambda x: x.shape, logs)
        logs = tf.nest.map_structure(lambda x: tf.zeros([n or 0 for n in x.shape], x.dtype), logs)
        rows = tf.TensorArray(vector.dtype, 0, dynamic_size=True, element_shape=vector.shape)
        scalar = tf.TensorShape([])
        _, _, logs, rows = tf.while_loop(
            lambda count, more, *_: more & (count < most),
            body,
            (0, True, logs, rows),
            (scalar, scalar, shapes, tf.TensorShape(None)),
            parallel_iterations=1,
        )
        return logs, rows.stack()

    return tf.function(many, autograph=False)
