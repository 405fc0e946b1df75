"""Gradient size over time."""

from . import options
from .base import Panel


class Gradients(Panel):
    """The model's gradient magnitude, each weight's gradient norm, and every layer's bands.

    `part` is "auto", "all", "kernels" or "biases".

    Example:
        tw.Gradients(watch, part="kernels")
    """

    _layout = "gradients"
    _arrays = {"frames": ("stats",)}  # noqa: RUF012

    part = options.part()
