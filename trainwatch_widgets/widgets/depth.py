"""Signal size against depth."""

from .base import Panel


class DepthProfile(Panel):
    """The size of activations and gradients from first layer to last, with the start as a ghost.

    Example:
        tw.DepthProfile(watch, step=100)
    """

    _layout = "depth"
    _arrays = {"frames": ("stats",)}  # noqa: RUF012
