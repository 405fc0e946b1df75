"""A user's data, read once from start to end, or to a limit."""

from collections.abc import Generator
from contextlib import closing
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from . import batches, detach
from .batches import Batch

ENDLESS_SAMPLES = 10_000
_UNCOPIED = (
    "The tf.data pipeline could not be copied, so it was read itself. "
    "If it shuffles and is also the training data, that changed the order of training."
)


class Source:
    """Checks the form of the data at once. `notices` says what reading it left out."""

    def __init__(self, data: Any, what: str, max_samples: int | None) -> None:
        self.notices: list[str] = []
        self._what, self._most = what, max_samples
        self._data = data if batches.is_stream(data) else batches.from_arrays(data)
        self.in_memory = isinstance(self._data, Batch)

    @property
    def lacks_labels(self) -> bool:
        """True only where that is known without reading."""
        if isinstance(self._data, tf.data.Dataset):
            spec = self._data.element_spec
            return not isinstance(spec, tuple) or len(spec) < 2
        return self.in_memory and self._data.y is None

    @property
    def samples(self) -> int | None:
        """How many samples there will be, where that is known without reading."""
        return min(self._data.size, self._most or self._data.size) if self.in_memory else None

    def read(
        self, model: Any, most_unknown: int, most_bytes: float = np.inf
    ) -> Generator[Batch, None, None]:
        """`most_unknown` limits a stream that does not say whether it ends."""
        limit, why = self._limit(most_unknown)
        samples = size = 0
        with detach.random_streams(self._data), closing(self._blocks(model)) as blocks:
            for block in blocks:
                if size > most_bytes and not self.in_memory:
                    limit, why = samples, f" is over {most_bytes / 2**30:g} GiB"
                if room := int(min(block.size, limit - samples)):
                    yield block.cut(0, room)
                samples, size = samples + room, size + block.nbytes
                if room < block.size:
                    self.notices.append(
                        f"The {self._what}{why}, so only its first {samples:,} samples are used."
                    )
                    break
        if not samples:
            raise ValueError(f"The {self._what} is empty. Expected {batches.FORMS}.")

    def _limit(self, most_unknown: int) -> tuple[float, str]:
        if self._most is not None:
            return self._most, " has more than `max_samples`"
        length = 0 if self.in_memory else batches.length(self._data)
        if length is None:
            return most_unknown, " had not ended"
        return (ENDLESS_SAMPLES, " is endless") if length == np.inf else (np.inf, "")

    def _blocks(self, model: Any) -> Any:
        data = self._data
        if self.in_memory:
            yield data
            return
        if isinstance(data, keras.utils.PyDataset):
            data = detach.py_dataset(data)
        elif isinstance(data, tf.data.Dataset) and (data := detach.dataset(data)) is None:
            data = self._data
            self.notices.append(_UNCOPIED)
        yield from batches.from_stream(data, model)
