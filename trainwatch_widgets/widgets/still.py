"""What stands for the Dashboard where no kernel runs: a few lines of text and a picture."""

import base64
import io
import logging
import uuid
import warnings
from importlib.util import find_spec

from ..run import Run

_MOST_METRICS = 8
_MOST_FINDINGS = 5
_DPI = 100

_log = logging.getLogger("trainwatch_widgets")


def still(run: Run, picture: bool) -> dict[str, str]:
    """The still by MIME type. Without matplotlib there is only text."""
    data = {"text/plain": text(run)}
    if picture and run.metrics and find_spec("matplotlib"):
        try:
            data["image/png"] = base64.b64encode(_png(run)).decode()
        except Exception:
            _log.warning("The run's summary picture could not be drawn.", exc_info=True)
    return data


def stand_in(png: str | None) -> dict[str, str]:
    """An output to follow the widget's, which shows nothing itself.

    In a trusted notebook whose kernel is gone, JupyterLab passes over the picture beside a widget
    and says "model not found". This style puts the picture in that message's place.
    """
    mark = f"trainwatch-still-{uuid.uuid4().hex}"
    lost = f".jp-OutputArea-child:has(+ * .{mark}) > .jp-OutputArea-output.lm-Panel:not(:has(*))"
    style = (
        f"{lost} {{ font-size: 0 }}"
        f"{lost}::before {{ content: 'A picture of the run. Its Dashboard needs the kernel.';"
        " display: block; font: 12px sans-serif; margin: 4px 0; opacity: 0.7 }"
        f"{lost}::after {{ content: url(data:image/png;base64,{png}) }}"
    )
    return {"text/html": f'<style class="{mark}">{style if png else ""}</style>', "text/plain": ""}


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
