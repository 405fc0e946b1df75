"""What a recording is: JSON documents plus tables of named, typed arrays. NumPy only."""

from .run import Run

__all__ = ["Run"]
