"""Which steps of an epoch to ask for, so that a number of samples spreads over all of it."""


class Spacing:
    def __init__(self) -> None:
        self._first = 0  # the epoch's first step
        self._length: int | None = None  # of the last whole epoch
        self._next = 0

    def begin(self, step: int) -> None:
        self._first = self._next = step

    def end(self, step: int) -> None:
        self._length = step + 1 - self._first
        self.begin(step + 1)

    def is_due(self, step: int) -> bool:
        return step >= self._next

    def took(self, step: int, samples: int, steps_per_epoch: int | None) -> None:
        """Note a sample, whoever asked for it."""
        done, length = step + 1 - self._first, steps_per_epoch or self._length
        if length and done <= length:
            # The first step of the next of `samples` equal stretches.
            stretch = (done - 1) * samples // length + 1
            self._next = self._first + -(-stretch * length // samples)
        else:  # with no end in sight, the gaps grow with the epoch
            self._next = step + max(1, 4 * done // samples)
