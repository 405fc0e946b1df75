"""What stands for the Dashboard where no kernel runs: a few lines of text and a picture."""

import base64
import io
import logging
import warnings
from importlib.util import find_spec
from typing import Any

from ..run import Run

_MOST_METRICS = 8
_MOST_FINDINGS = 5
_DPI = 100

_log = logging.getLogger("trainwatch_widgets")


def still(run: Run, picture: bool) -> tuple[dict[str, Any], dict[str, Any]]:
    """Data and metadata by MIME type. Without matplotlib there is only text."""
    data: dict[str, Any] = {"text/plain": text(run)}
    if picture and run.metrics and find_spec("matplotlib"):
        try:
            data["image/png"] = base64.b64encode(_png(run)).decode()
        except Exception:
            _log.warning("The run's summary picture could not be drawn.", exc_info=True)
    return data, {}


def text(run: Run) -> str:
    """The run's state, its newest metrics and its findings."""
    lines = [repr(run)]
    if error := run.info["error"]:
        lines.append(f"error: {error}")
    if metrics := newest_metrics(run):
        lines.append(metrics)
    findings = run.findings
    for finding in findings[:_MOST_FINDINGS]:
        cleared = "" if finding.cleared is None else f" (cleared at step {finding.cleared:,})"
        lines.append(f"{finding.severity}{cleared}: {finding.message} {finding.fix}")
    if len(findings) > _MOST_FINDINGS:
        lines.append(f"and {len(findings) - _MOST_FINDINGS} more in run.findings")
    return "\n".join(lines)


def newest_metrics(run: Run, most: int = _MOST_METRICS) -> str:
    """The last epoch's metrics, or before an epoch has ended, the last batch's."""
    tables = run._store.tables
    per = "epoch" if tables["epochs"].rows else "batch"
    rows = tables["epochs"].rows or tables["batches"].rows
    if not rows:
        return ""
    values = [f"{n} {run.metric(n, per).values[-1]:.4g}" for n in list(rows[-1].arrays)[:most]]
    return f"last {per}: {', '.join(values)}"


def _png(run: Run) -> bytes:
    from .picture import plot

    buffer = io.BytesIO()
    with warnings.catch_warnings():
        # A name in a script that the font lacks is not worth a warning nobody asked for.
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        plot(run).savefig(buffer, format="png", dpi=_DPI)
    return buffer.getvalue()
