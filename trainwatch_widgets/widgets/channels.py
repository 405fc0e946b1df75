"""A layer's channels over time."""

from . import options
from .base import Panel

_ARRAYS = ("stats", "unit_layout", "unit_rates", "unit_channels")


class ChannelMap(Panel):
    """How often each channel of a layer was active, over time. Silent channels are striped orange.

    `sort` is "auto", "index", "activity" or "death"; `source` is "training" or "probe".

    Example:
        tw.ChannelMap(watch, layer="conv2", sort="death")
    """

    _layout = "channels"
    _arrays = {"frames": _ARRAYS, "probe": _ARRAYS}  # noqa: RUF012

    sort = options.Choice(("auto", "index", "activity", "death"))
    source = options.source()
