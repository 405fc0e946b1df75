"""Tensors in the tuples, lists, dicts and dataclasses that modules take and give."""

import copy
import dataclasses
import operator
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from typing import Any

import torch

_SEQUENCES, _PLAIN = (tuple, list), (torch.Tensor, torch.nn.Parameter)
_ATOMS = frozenset({type(None), bool, int, float, str})


def tensors_in(nest: object) -> list[torch.Tensor]:
    if isinstance(nest, torch.Tensor):
        return [nest]
    if isinstance(nest, _SEQUENCES):
        parts: Iterable[object] = nest
    else:
        parts = _fields(nest).values()
    found = []
    for part in parts:
        if isinstance(part, torch.Tensor):
            found.append(part)
        elif type(part) not in _ATOMS:
            found += tensors_in(part)
    return found


def is_measurable(tensor: torch.Tensor) -> bool:
    """Whether it is a plain, dense tensor of real floats, and not an offloaded one."""
    is_plain = type(tensor) in _PLAIN and not tensor.is_nested
    is_plain = is_plain and not tensor.is_meta and tensor.dtype is not torch.float4_e2m1fn_x2
    return is_plain and tensor.is_floating_point() and tensor.layout is torch.strided


def why_unmeasurable(tensor: torch.Tensor) -> str:
    if tensor.is_meta:
        return "it is offloaded, so it has no values between its calls"
    if torch.nn.parameter.is_lazy(tensor):
        return "it is lazy, and has no values until its module is called"
    if type(tensor) not in _PLAIN:
        return f"it is a {type(tensor).__name__}, whose values cannot be read as they are"
    if tensor.layout is not torch.strided or tensor.is_nested:
        return "it is not dense"
    return f"it holds {str(tensor.dtype).removeprefix('torch.')} values"


def with_each(function: Callable[[torch.Tensor], Any], nest: Any) -> Any:
    """A nest like this one, with the function applied to every tensor."""
    if isinstance(nest, torch.Tensor):
        return function(nest)
    if isinstance(nest, _SEQUENCES):
        parts = [with_each(function, part) for part in nest]
        return type(nest)(*parts) if hasattr(nest, "_fields") else type(nest)(parts)
    if not (fields := {name: with_each(function, v) for name, v in _fields(nest).items()}):
        return nest
    if isinstance(nest, Mapping) and not isinstance(nest, MutableMapping):
        return fields
    changed = copy.copy(nest)
    put: Any = operator.setitem if isinstance(nest, Mapping) else object.__setattr__
    for name, value in fields.items():
        put(changed, name, value)
    return changed


def only_tensors(nest: object) -> Any:
    """The tensors, detached, in plain tuples and dicts. None if there are none."""
    if isinstance(nest, torch.Tensor):
        return nest.detach() if nest.requires_grad else nest
    if isinstance(nest, _SEQUENCES):
        return tuple(part for part in map(only_tensors, nest) if part is not None) or None
    parts = {name: only_tensors(part) for name, part in _fields(nest).items()}
    return {name: part for name, part in parts.items() if part is not None} or None


def _fields(nest: object) -> Mapping[Any, Any]:
    if isinstance(nest, Mapping):
        return nest
    if dataclasses.is_dataclass(nest) and not isinstance(nest, type):
        return {field.name: getattr(nest, field.name) for field in dataclasses.fields(nest)}
    return {}
