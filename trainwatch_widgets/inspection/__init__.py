"""Look inside a model without training it."""

from .activity import measure_activity
from .one_step import inspect
from .tapping import tap
from .tracing import trace

__all__ = ["inspect", "measure_activity", "tap", "trace"]
