"""The run file: one SQLite database that holds a Store's documents and tables.

docs/run-file.md describes the format. Every file ever written must stay readable.
"""

from .follower import follow
from .reader import load
from .writer import save

__all__ = ["follow", "load", "save"]
