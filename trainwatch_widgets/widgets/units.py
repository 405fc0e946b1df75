"""Silent, saturated and dormant units across the model."""

from . import options
from .base import Panel


class Units(Panel):
    """A rate over time for the model and for each layer, and a grid of all layers' unit maps.

    `rate` is "dead_rate", "activation_rate", "spatial_dead_rate", "saturated" or "dormant";
    `source` is "training" or "probe".

    Example:
        tw.Units(watch, rate="dormant")
    """

    _layout = "units"
    _arrays = {"frames": ("stats", "unit_"), "probe": ("unit_",)}  # noqa: RUF012

    rate = options.Choice(
        ("auto", "dead_rate", "activation_rate", "spatial_dead_rate", "saturated", "dormant")
    )
    source = options.source()
