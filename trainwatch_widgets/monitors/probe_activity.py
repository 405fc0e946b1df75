"""Exact unit activity, added up over batches."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from ..capture import activity
from ..capture.framer import count_activity
from ..capture.layout import Capture
from ..run.schema import Schema


class ProbeActivity:
    """Counts the outputs that the schema knows: those of the watched layers."""

    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        self._counts: dict[int, activity.Counts] = {}

    @property
    def rows(self) -> Collection[int]:
        return self._counts.keys()

    def add(self, capture: Capture) -> None:
        known = [o for o in capture.layout.outputs if ("activation", o.name) in self._schema.index]
        capture = replace(capture, layout=replace(capture.layout, outputs=known))
        for row, counts in count_activity(capture, self._schema).items():
            self._counts[row] = self._counts[row] + counts if row in self._counts else counts

    def arrays(self) -> dict[str, np.ndarray]:
        return activity.shares(self._counts)
