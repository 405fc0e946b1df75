"""The model's layers as a table."""

from .base import Panel


class ModelTable(Panel):
    """Each layer's type, settings, output shape, parameters and inbound layers, with totals.

    Example:
        tw.ModelTable(watch)
    """

    _layout = "model"
