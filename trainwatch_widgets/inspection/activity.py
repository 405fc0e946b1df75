"""`tw.measure_activity`: exact unit activity over a whole data set."""

import time
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from ..capture.framer import register
from ..capture.layout import Capture
from ..capture.summary import Summary
from ..monitors import arguments
from ..monitors.forward import Forward, check_model
from ..monitors.probe_activity import ProbeActivity
from ..monitors.source import Source
from ..run import Run, bins, stats
from ..run.schema import Schema

MOST_OF_UNKNOWN = 10_000_000  # samples of a stream that does not say whether it ends


def measure_activity(
    model: Any,
    data: Any,
    *,
    batch_size: int | None = None,
    max_samples: int | None = None,
    progress: bool = True,
) -> Run:
    """Count which units are active on all of a data set, with `training=False`.

    Returns a Run of one frame, which displays as the unit maps. The model is left as it was.

    Example:
        run = tw.measure_activity(model, x_test)
        run.activity("conv").dead_rate[0], run.model_activity("dead_rate").max[0]

    Args:
        data: whatever a probe may be, or a generator of batches. It is streamed, not kept.
        batch_size: by default as many samples as give 32 MiB of layer outputs.
        max_samples: use only the first so many.
        progress: show a progress bar.
    """
    check_model(model, "measure_activity")
    source = Source(data, "data set", arguments.optional("max_samples", max_samples))
    forward = Forward([model], arguments.optional("batch_size", batch_size))
    run, started = Run(model.name), time.perf_counter()
    store = run._store
    units: ProbeActivity | None = None
    frame: dict[str, np.ndarray] = {}
    with (
        closing(source.read(model, MOST_OF_UNKNOWN)) as blocks,
        closing(forward.over(forward.whole_batches(blocks, source.notices))) as batches,
        tqdm(desc="Activity", total=source.samples, unit=" samples", disable=not progress) as bar,
    ):
        for seen in batches:
            if units is None:
                register(store, replace(seen.capture.layout, weights=[]))
                units = ProbeActivity(store.schema)
            units.add(seen.capture)
            frame = _pooled(frame, seen.capture, store.schema)
            bar.update(seen.batch.size)
    assert units is not None
    elapsed = time.perf_counter() - started
    store.update_info(
        status="finished", step=0, elapsed=elapsed, purpose="activity", diagnosed=False
    )
    for notice in source.notices:
        store.notice(notice)
    frame["drift"] = np.full((len(frame["stats"]), 2), np.nan)
    store.append("frames", 0, frame | units.arrays())
    return run


def _pooled(so_far: dict[str, np.ndarray], capture: Capture, schema: Schema) -> dict[str, Any]:
    """The statistics and histograms of every output, with one more batch in them."""
    summary = Summary(len(schema.tensors))
    for output in capture.layout.outputs:
        row = schema.index.get(("activation" if output.layer else "input", output.name))
        for piece in output.pieces if row is not None else ():
            summary.add(row or 0, capture.tensors[piece.values])
    new = summary.arrays()
    if not so_far:
        return new
    keys, counts = bins.add(*([so_far[k], new[k]] for k in ("hist_keys", "hist_counts")))
    pooled = stats.pool(np.stack([so_far["stats"], new["stats"]]))
    return {"stats": pooled, "hist_keys": keys, "hist_counts": counts}
