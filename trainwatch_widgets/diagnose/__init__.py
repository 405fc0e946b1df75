"""Run in, findings out. NumPy only, so it works on a loaded Run as on a live one.

Example:
    rules = tw.diagnose.Rules(silence=["overfitting"], thresholds={"dead_units": {"share": 0.7}})
    tw.Watch(rules=rules)                             # during training
    tw.diagnose.check(tw.load("run.trainwatch"), rules)  # or afterwards
"""

from ..run.finding import Finding
from .rules import KINDS, Rules, check
from .text import report

__all__ = ["KINDS", "Finding", "Rules", "check", "report"]
