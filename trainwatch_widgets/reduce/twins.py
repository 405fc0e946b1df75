"""Rows that read the very same tensor, as a block and its last layer do, are measured once."""

from collections import Counter
from collections.abc import Container, Mapping, Sequence
from dataclasses import replace

import numpy as np

from ..run import bins
from .activity import Counts
from .reads import Read


class Twins:
    """Measure only `distinct`. The methods then give each twin the figures of its original."""

    def __init__(self, reads: Sequence[Read], rows: int, apart: Container[int] = ()) -> None:
        """The rows in `apart` are left as they are."""
        self.distinct: list[Read] = []
        self._originals: dict[int, int] = {}
        times, first = Counter(read.row for read in reads), dict[Read, int]()
        for read in reads:
            fills_its_row = times[read.row] == 1 and read.statistics and read.row not in apart
            is_plain = fills_its_row and not (read.update or read.distance)
            original = first.setdefault(replace(read, row=0), read.row) if is_plain else read.row
            if original == read.row:
                self.distinct.append(read)
            else:
                self._originals[read.row] = original
        self._sources = np.arange(rows)
        self._sources[[*self._originals]] = [*self._originals.values()]

    def stats(self, table: np.ndarray) -> np.ndarray:
        return table[self._sources] if self._originals else table

    def units(self, counts: Mapping[int, Counts]) -> Mapping[int, Counts]:
        more = {twin: counts[row] for twin, row in self._originals.items() if row in counts}
        return dict(sorted({**counts, **more}.items())) if more else counts

    def histograms(self, keys: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if not self._originals:
            return keys, counts
        sources, rows = self._sources, np.arange(len(self._sources))
        starts, stops = np.searchsorted(keys, np.stack([sources, sources + 1]) * bins.BINS)
        sizes = stops - starts
        taken = np.arange(sizes.sum()) + (stops - sizes.cumsum()).repeat(sizes)
        moved = keys[taken] + ((rows - sources) * bins.BINS).repeat(sizes)
        return moved.astype(keys.dtype), counts[taken]
