"""The raw tensors of one sampled step."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, eq=False)
class Sample:
    """The raw tensors of one step, by layer or weight name, for the watched layers.

    Values are eager tensors, on the device that made them. Holding one keeps its memory.
    """

    step: int
    loss: float  # this batch's own; NaN if the step shows none
    weights: dict[str, Any]  # before the update
    updated: dict[str, Any]  # after it
    # Unscaled and summed over replicas. A sparse gradient is a tf.IndexedSlices with unique rows,
    # and a trainable weight with no gradient has None.
    gradients: dict[str, Any]
    # One tensor for each call of the layer, on each replica.
    activations: dict[str, list[Any]]
    activation_gradients: dict[str, list[Any]]
    variables: dict[str, Any]  # the live Keras variables
    layer_of: dict[str, str]  # the layer of each weight and output name
