"""A tensor's distribution, now and over time."""

from ..run.schema import KINDS
from .base import Panel
from .options import Choice


class Histograms(Panel):
    """The histogram of a layer or weight at the cursor, beside its history.

    `kind` is any kind of tensor, `scale` is "auto", "linear" or "symlog", and `history` is
    "density" or "ridgeline".

    Example:
        tw.Histograms(watch, layer="dense/kernel", kind="gradient", scale="symlog")
    """

    _layout = "histograms"
    _arrays = {"frames": ("stats", "hist_")}  # noqa: RUF012

    kind = Choice(("activation", *(kind for kind in KINDS if kind != "activation")))
    scale = Choice(("auto", "linear", "symlog"))
    history = Choice(("density", "ridgeline"))
