"""Choose one of a model's several outputs, and the labels and weights that go with it."""

from collections.abc import Mapping
from typing import Any

from ..run.names import unknown


def pick(structure: Any, output: str | int | None, model: Any) -> Any:
    """The entry of a list or dict for an output's name or index; a lone array as it is."""
    if not isinstance(structure, (Mapping, list, tuple)):
        return structure
    names = list(getattr(model, "output_names", None) or [])
    if isinstance(structure, Mapping):
        # Keras orders a dict by its keys.
        names = names if set(names) == set(structure) else sorted(structure)
        entries = [structure[name] for name in names]
    else:
        entries = list(structure)
        names = names if len(names) == len(entries) else []
    if output in names:
        return entries[names.index(output)]
    if output is None or (isinstance(output, int) and -len(entries) <= output < len(entries)):
        return entries[output or 0]
    raise unknown("output", output, names or map(str, range(len(entries))))
