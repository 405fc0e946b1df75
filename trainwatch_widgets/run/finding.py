"""A finding, as the `findings` document holds it."""

from dataclasses import dataclass, field
from typing import Any

SEVERITIES = ("info", "warning", "error")


@dataclass(frozen=True)
class Finding:
    """Something that is wrong with a run: what, where it began, and what to try."""

    kind: str
    severity: str
    layers: list[str]  # where it began comes first; empty if it is about the whole model
    step: int  # the first step that shows it
    message: str
    fix: str
    effects: list[str] = field(default_factory=list)  # what else follows from the same cause
    cleared: int | None = None  # the step at which it no longer held
    # The chart that shows it: {"panel": a data-panel name, "kind": ..., "statistic": ...}.
    chart: dict[str, Any] = field(default_factory=dict)
    evidence: dict[str, Any] = field(default_factory=dict)  # the message's figures, as JSON
