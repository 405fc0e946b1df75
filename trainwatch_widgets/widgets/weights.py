"""How the weights move."""

from . import options
from .base import Panel


class Weights(Panel):
    """Each weight's norm, update ratio and distance from its start.

    `part` is "auto", "all", "kernels" or "biases".

    Example:
        tw.Weights(watch, layer="dense")
    """

    _layout = "weights"
    _arrays = {"frames": ("stats", "drift")}  # noqa: RUF012

    part = options.part()
