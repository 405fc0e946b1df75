"""Notes what PyTorch's two attention functions are given, and then calls them as they are.

A function has no hooks. So while a followed module runs, the names that refer to one of the two
refer to a stand-in: those in `torch.nn.functional`, and those in the file of the module's own code.
A TorchFunctionMode would need no names, but it turns off fused paths, which round differently.
"""

import functools
import inspect
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from ....protocols.layout import AttentionCall, Place
from ....reduce.attention import HIDDEN_BELOW, HeadFigures, figures_of
from .. import nests, private
from ..tensors import TENSORS

Namespace = dict[str, Any]
Arguments = Mapping[str, Any]
# Takes a module's arguments, and gives a mask that is false on padding.
PaddingReader = Callable[[tuple[Any, ...], Arguments], torch.Tensor | None]

_DOT_PRODUCT = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
_MULTI_HEAD = inspect.signature(functional.multi_head_attention_forward)


@dataclass(frozen=True, eq=False)
class Operands:
    """Those of a `layout.AttentionCall`, with the heads before the positions."""

    queries: torch.Tensor
    keys: torch.Tensor
    scale: float
    is_causal: bool
    mask: torch.Tensor | None = None
    bias: torch.Tensor | None = None
    query_mask: torch.Tensor | None = None

    def as_call(self, layer: str, place: Callable[[Any], Place]) -> AttentionCall:
        masks = [x if x is None else place(x) for x in (self.mask, self.bias, self.query_mask)]
        given = self.queries.shape[1], place(self.queries), place(self.keys), self.scale
        return AttentionCall(layer, *given, True, self.is_causal, *masks)

    def summarised(self) -> "Summarised":
        arrays: list[Any] = []

        def place(tensor: Any) -> Place:
            arrays.append(tensor)
            return len(arrays) - 1

        call = self.as_call("", place)
        return Summarised(call.heads, figures_of(TENSORS, call, dict(enumerate(arrays))))


@dataclass(frozen=True, eq=False)
class Summarised:
    """A call whose operands there was no room to copy."""

    heads: int
    figures: HeadFigures

    def as_call(self, layer: str, place: Callable[[Any], Place]) -> AttentionCall:
        return AttentionCall(layer, self.heads, place(self.figures), place(self.figures), 1.0)


# It is called after the step. Selective checkpointing counts the products of a forward pass, and
# one more would put it out of step.
Attended = Callable[[], Operands | Summarised]
Keep = Callable[[torch.Tensor], torch.Tensor]  # a copy, or a view for reading at once
# Keeps what it needs of a call. Its last argument is false where the running layer has padding.
Reader = Callable[[Arguments, Keep, torch.Tensor | None], Callable[[], Operands] | None]


def bytes_to_keep(given: Arguments) -> int:
    """What a Reader copies of a call."""
    query, key = given["query"], given["key"]
    kernels = 8 * query.shape[-1] ** 2 if "num_heads" in given else 0  # two, in float32
    return query.nbytes + key.nbytes + kernels


def summarised_now(operands: Callable[[], Operands], device: torch.device) -> Attended:
    with torch.no_grad(), torch.autocast(device.type, enabled=False):
        found = operands().summarised()
    return lambda: found


class _ThreadAttention(threading.local):
    listener: "AttentionTaps | None" = None


_threads = _ThreadAttention()


def _stand_in(original: Any, named: Callable[..., Arguments], read: Reader) -> Callable[..., Any]:
    @functools.wraps(original)
    def stand_in(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or (listener := _threads.listener) is None:
            return original(*args, **kwargs)
        try:
            _threads.listener = None  # the one function may call the other
            result = original(*args, **kwargs)
        finally:
            _threads.listener = listener
        listener.note_call(read, named(*args, **kwargs))
        return result

    return stand_in


def _detached(*masks: torch.Tensor | None) -> list[torch.Tensor | None]:
    return [None if mask is None else mask.detach() for mask in masks]


def _query_mask(kept: torch.Tensor | None, samples: int, queries: int) -> torch.Tensor | None:
    return kept[:, None, :, None] if kept is not None and kept.shape == (samples, queries) else None


def _dot_product(
    given: Arguments, keep: Keep, kept: torch.Tensor | None
) -> Callable[[], Operands] | None:
    queries, keys, mask = given["query"].detach(), given["key"].detach(), given.get("attn_mask")
    if mask is not None and type(mask) not in (torch.Tensor, nn.Parameter):
        return None  # such as a CausalBias, which holds no values
    if queries.ndim < 4:  # one head
        queries, keys, mask = (
            x if x is None or x.ndim < 2 else x.unsqueeze(-3) for x in (queries, keys, mask)
        )
    samples = np.broadcast_shapes(queries.shape[:-3], keys.shape[:-3])
    heads = max(queries.shape[-3], keys.shape[-3])

    def by_sample(x: torch.Tensor) -> torch.Tensor:
        return x.expand(*samples, -1, -1, -1).reshape(-1, *x.shape[-3:])

    queries = queries.expand(*queries.shape[:-3], heads, -1, -1)
    if mask is not None and mask.ndim > 3 and len(samples) > 1:
        mask = by_sample(mask.detach())
    q, k = keep(by_sample(queries)), keep(by_sample(keys))
    scale = queries.shape[-1] ** -0.5 if given.get("scale") is None else float(given["scale"])
    is_causal, is_flags = (
        bool(given.get("is_causal")),
        mask is not None and mask.dtype == torch.bool,
    )
    masks = (mask, None) if is_flags else (None, mask)
    query_mask = _query_mask(kept, q.shape[0], q.shape[2])
    found = Operands(q, k, scale, is_causal, *_detached(*masks, query_mask))
    return lambda: found


def _multi_head(
    given: Arguments, keep: Keep, kept: torch.Tensor | None
) -> Callable[[], Operands] | None:
    query, key, heads = given["query"], given["key"], given["num_heads"]
    if given.get("static_k") is not None:
        return None
    is_self = query.is_set_to(key)

    def by_sample(x: torch.Tensor) -> torch.Tensor:
        return x.detach().transpose(0, 1) if x.ndim == 3 else x.detach()[None]

    q = keep(by_sample(query))
    k = q if is_self else keep(by_sample(key))
    if given.get("use_separate_proj_weight"):
        kernels = given["q_proj_weight"], given["k_proj_weight"]
    else:
        kernels = given["in_proj_weight"].detach().chunk(3)[:2]
    biases = given["in_proj_bias"]
    biases = (None, None) if biases is None else biases.detach().chunk(3)[:2]
    project = [*map(_projection, kernels, biases)]
    learned = None if given["bias_k"] is None else given["bias_k"].detach().clone()
    allowed, padding = given.get("attn_mask"), given.get("key_padding_mask")
    adds_zero, is_causal = given["add_zero_attn"], bool(given.get("is_causal"))

    def operands() -> Operands:
        queries, keys = (each(x) for each, x in zip(project, (q, k), strict=True))
        rows, length = keys.shape[:2]
        if learned is not None:
            keys = torch.cat([keys, learned.expand(rows, 1, -1)], 1)
        keys = functional.pad(keys, (0, 0, 0, int(adds_zero)))
        added = keys.shape[1] - length
        # `is_causal` only says what the mask is, which then need not be read.
        bias = None if is_causal and not added else _additive(allowed, added)
        if bias is not None and bias.ndim == 3:
            bias = bias.unflatten(0, (-1, heads))
        mask, query_mask = None, _query_mask(kept, *q.shape[:2])
        if (padded := _additive(padding, added)) is not None:
            mask = padded.reshape(-1, 1, 1, keys.shape[1]) >= HIDDEN_BELOW
            query_mask = mask[..., :length].mT if is_self else query_mask
        queries, keys = (x.unflatten(-1, (heads, -1)).transpose(1, 2) for x in (queries, keys))
        masks = _detached(mask, bias, query_mask)
        return Operands(queries, keys, queries.shape[-1] ** -0.5, is_causal and not added, *masks)

    return operands


def _projection(
    kernel: torch.Tensor, bias: torch.Tensor | None
) -> Callable[[torch.Tensor], torch.Tensor]:
    """With copies of the weights, which the optimizer will have changed by the time it is used."""
    kernel = kernel.detach().to(torch.float32, copy=True)
    bias = None if bias is None else bias.to(torch.float32, copy=True)
    return lambda x: functional.linear(x.float(), kernel, bias)


def _additive(mask: torch.Tensor | None, added: int) -> torch.Tensor | None:
    """A mask of MultiheadAttention's, where true hides, as a bias that is open to added keys."""
    if mask is None:
        return None
    mask = torch.where(mask, -torch.inf, 0.0) if mask.dtype == torch.bool else mask
    return functional.pad(mask, (0, added)) if added else mask


def padding_reader(module: nn.Module) -> PaddingReader | None:
    """For those of PyTorch's transformer modules that can be told where the padding is."""
    if isinstance(module, nn.TransformerEncoder | nn.TransformerEncoderLayer):
        return functools.partial(_padding, 2, "src_key_padding_mask")
    if isinstance(module, nn.TransformerDecoder | nn.TransformerDecoderLayer):
        return functools.partial(_padding, 4, "tgt_key_padding_mask")
    return _padding_of_self_attention if isinstance(module, nn.MultiheadAttention) else None


def _padding_of_self_attention(args: tuple[Any, ...], kwargs: Arguments) -> torch.Tensor | None:
    is_self = len(args) > 1 and args[0] is args[1]
    return _padding(3, "key_padding_mask", args, kwargs) if is_self else None


def _padding(
    place: int, name: str, args: tuple[Any, ...], kwargs: Arguments
) -> torch.Tensor | None:
    mask = args[place] if len(args) > place else kwargs.get(name)
    if not isinstance(mask, torch.Tensor) or mask.ndim != 2:
        return None
    return ~mask if mask.dtype == torch.bool else mask >= HIDDEN_BELOW


_STAND_INS = {
    id(original): _stand_in(original, named, read)
    for original, named, read in (
        (
            functional.scaled_dot_product_attention,
            lambda *args, **kwargs: dict(zip(_DOT_PRODUCT, args, strict=False)) | kwargs,
            _dot_product,
        ),
        (
            functional.multi_head_attention_forward,
            lambda *args, **kwargs: _MULTI_HEAD.bind(*args, **kwargs).arguments,
            _multi_head,
        ),
    )
}


class AttentionTaps:
    """The wrappers on the attention functions during one step or pass."""

    def __init__(self, on_call: Callable[[Reader, Arguments], None]) -> None:
        self._on_call = on_call
        self._searched: set[int] = set()
        self._classes: set[type] = set()  # whose files have been searched
        self._replaced: list[tuple[Namespace, str, Any]] = []

    def put_on(self, module: nn.Module) -> None:
        if type(module) not in self._classes:
            self._replace_for(type(module))
            self._classes.add(type(module))
        _threads.listener = self

    def _replace_for(self, kind: type) -> None:
        forward = inspect.getattr_static(kind, "forward")  # TorchScript's cannot be got
        own = getattr(inspect.unwrap(forward), "__globals__", {})
        for names in (vars(functional), own):
            if id(names) not in self._searched:
                self._searched.add(id(names))
                for name, value in [(n, v) for n, v in [*names.items()] if id(v) in _STAND_INS]:
                    self._replaced.append((names, name, value))
                    names[name] = _STAND_INS[id(value)]

    def take_off(self) -> None:
        """Put the original functions back. If that is interrupted, call it again."""
        for names, name, original in self._replaced:
            names[name] = original
        self._replaced, self._searched, self._classes = [], set(), set()
        if _threads.listener is self:
            _threads.listener = None

    def close(self) -> None:
        self.take_off()
        self._on_call = lambda *_: None

    def note_call(self, read: Reader, given: Arguments) -> None:
        tensors = given["query"], given["key"]
        if not private.is_transformed() and all(
            nests.is_measurable(x) and x.numel() for x in tensors
        ):
            self._on_call(read, given)
