"""Whether tensors fit narrower number formats."""

from ..run.schema import KINDS
from .base import Panel
from .options import Choice


class Precision(Panel):
    """Each tensor's magnitudes against a format's range, and the loss scale over time.

    `format` is "float16", "bfloat16", "float8_e4m3" or "float8_e5m2".

    Example:
        tw.Precision(watch, kind="gradient", format="float8_e5m2")
    """

    _layout = "precision"
    _arrays = {"frames": ("stats", "hist_"), "batches": ("loss_scale",)}  # noqa: RUF012

    kind = Choice(("activation_gradient", *(k for k in KINDS if k != "activation_gradient")))
    format = Choice(("float16", "bfloat16", "float8_e4m3", "float8_e5m2"))
