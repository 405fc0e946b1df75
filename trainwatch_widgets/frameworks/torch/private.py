"""The private names of PyTorch and Lightning that we use. See `tests/torch/test_private.py`."""

import ctypes
import functools
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pkgutil import resolve_name
from types import FrameType
from typing import Any, TypeVar

import torch
from torch import nn
from torch.utils.checkpoint import CheckpointFunction

from ...protocols.stack import callers, locals_of

_F = TypeVar("_F", bound=Callable[..., Any])

Saved = dict[tuple[Any, str], Any]  # tensors, by autograd's node and the name that it gives them

# If a module has this attribute, calling the module calls it. `Module.compile` sets it.
CALL = "_compiled_call_impl"
# The dict of a module's own parameters.
PARAMETERS = "_parameters"
# The attributes in which wrappers hold the module that they stand for.
COMPILED, SHARDED, CHECKPOINTED = "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"
SET_UP_BY_FABRIC = "_forward_module"
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
# What every module holds, besides the user's own attributes.
MODULE_ATTRIBUTES = frozenset(vars(nn.Module()))

# The function with which `clip_grad_norm_` measures the gradients, and its module.
TOTAL_NORM = torch.nn.utils.clip_grad, "_get_total_norm"

# The method of Lightning's Trainer that is on the stack while it trains, also in a spawned process.
LIGHTNING_FIT = "_fit_impl"
# The method of Hugging Face's Trainer that runs one epoch, with its evaluations and checkpoints.
HUGGING_FACE_EPOCH = "_run_epoch"

# What taps and extra passes need. A tap runs in the model's own call, so it must never fail.
_EVAL_FRAME = "torch._C:_dynamo.eval_frame"
_ESSENTIAL = (
    *(f"torch.nn:Module.{name}" for name in (CALL, "_call_impl")),
    *(f"{_EVAL_FRAME}.{name}" for name in ("set_eval_frame", "set_code_exec_strategy")),
    *(f"{_EVAL_FRAME}.{name}" for name in ("_FrameAction.SKIP", "_FrameExecStrategy")),
    "torch._C:_are_functorch_transforms_active",
    "torch._C:_current_graph_task_id",
    "torch.utils._python_dispatch:TorchDispatchMode",
)


class _Gone:
    """Stands for a name that has moved, so that this module can be imported all the same."""

    def __init__(self, *args: object) -> None:
        pass


def _find(name: str, default: object = _Gone) -> Any:
    try:
        return resolve_name(name)
    except (ImportError, AttributeError):
        return default


def moved() -> list[str]:
    """The names that taps and extra passes need, and that this PyTorch lacks."""
    return [name.replace(":", ".") for name in _ESSENTIAL if _find(name) is _Gone]


DispatchMode: Any = _find("torch.utils._python_dispatch:TorchDispatchMode")
Loss: Any = _find("torch.nn.modules.loss:_Loss")
BatchNorm: Any = _find("torch.nn.modules.batchnorm:_BatchNorm")
Convolution: Any = _find("torch.nn.modules.conv:_ConvNd")
Dropout: Any = _find("torch.nn.modules.dropout:_DropoutNd")
LoaderIterator: Any = _find("torch.utils.data.dataloader:_BaseDataLoaderIter")

_eval_frame = _find(_EVAL_FRAME)
# Turns `torch.compile`'s interception of Python calls on or off, and gives what it was before.
set_compiler = _find(f"{_EVAL_FRAME}.set_eval_frame", lambda compiler: None)


def never_compiled(function: _F) -> _F:
    """Have `torch.compile` run this function as it is. What it calls may still be compiled."""
    with suppress(AttributeError, TypeError):  # see `moved`
        action = _eval_frame._FrameAction
        strategy = _eval_frame._FrameExecStrategy(action.SKIP, action.DEFAULT)
        _eval_frame.set_code_exec_strategy(function.__code__, strategy)
    return function


def outside_compiler(function: _F) -> _F:
    """For a hook: it is never compiled, and it does nothing while other code is being compiled."""

    @functools.wraps(function)
    @never_compiled
    def plain(*args: Any) -> Any:
        if torch.compiler.is_compiling():
            return None
        compiler = set_compiler(None)
        try:
            return function(*args)
        finally:
            set_compiler(compiler)

    return plain  # type: ignore[return-value]


def is_compiled(function: object) -> bool:
    """Whether `torch.compile` made this function."""
    return hasattr(function, "_torchdynamo_orig_callable")


def is_redirected(module: nn.Module) -> bool:
    """Whether Lightning has made the module's next call run `training_step`, as it does for DDP."""
    return getattr(vars(module).get("forward"), "__name__", None) == "wrapped_forward"


def allows_uneven_steps(wrapper: nn.Module) -> bool:
    """Whether DistributedDataParallel has been put under `Join`."""
    return getattr(getattr(wrapper, "_join_config", None), "enable", False)


def plain_call(module: nn.Module) -> Callable[..., Any]:
    """The module's hooks and its `forward`."""
    return module._call_impl


def called_module() -> nn.Module | None:
    """For a function that is in a module's CALL attribute: the module that is being called."""
    return sys._getframe(2).f_locals.get("self")


def owner_of(part: nn.Module) -> nn.Module | None:
    """The model whose method is calling this part of it, as when a policy flattens its input."""
    for frame in reversed([*callers()]):
        kind = frame.f_globals.get(frame.f_code.co_qualname.partition(".")[0])
        if isinstance(kind, type) and issubclass(kind, nn.Module):
            owner = locals_of(frame).get("self")
            if isinstance(owner, nn.Module) and any(one is part for one in owner.modules()):
                return owner
    return None


def reentrant_checkpoint() -> FrameType | None:
    """The call of a reentrant checkpoint that is running its function for the first time."""
    forward = CheckpointFunction.forward.__code__
    return next((frame for frame in callers() if frame.f_code is forward), None)


def has_input_gradient(checkpoint: FrameType) -> bool:
    return any(locals_of(checkpoint)["ctx"].needs_input_grad)


def is_transformed() -> bool:
    """Whether tensors are stand-ins now, as under `torch.vmap` or `torch.jit.trace`."""
    return torch._C._are_functorch_transforms_active() or torch.jit.is_tracing()


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def after_backward(function: Callable[[], None]) -> None:
    """From a gradient's hook: call the function once this backward pass is complete."""
    queue = torch.autograd.Variable._execution_engine.queue_callback
    # Queued twice over, it comes after DistributedDataParallel has averaged the gradients.
    queue(functools.partial(queue, function))


def version(tensor: torch.Tensor) -> int:
    """How often it has been changed in place."""
    return 0 if tensor.is_inference() else tensor._version


def users_of(storage: torch.UntypedStorage) -> int:
    """How many tensors and arrays lie in this memory, and a constant."""
    return torch._C._storage_Use_Count(storage._cdata)


def base_of(tensor: torch.Tensor) -> torch.Tensor | None:
    """The tensor that this one is a view of."""
    return tensor._base


def saved_result(node: Any) -> torch.Tensor | None:
    """What an operation gave, unless reading that would make a checkpoint compute it again."""
    return None if is_packed(node, "result") else node._saved_result


def is_packed(node: Any, name: str) -> bool:
    """Whether a hook, such as a checkpoint's, holds what a node saved under this name."""
    raw = getattr(node, f"_raw_saved_{name}")
    if (hook := getattr(raw, "unpack_hook", _Gone)) is not _Gone:
        return bool(hook)
    parts = [one for one in (raw if isinstance(raw, tuple) else [raw]) if one is not None]
    if all(hasattr(one, "unpack_hook") for one in parts):
        return any(one.unpack_hook for one in parts)
    # PyTorch 2.8 tells only by refusing a second pair of hooks. These two change nothing.
    if (key := ("trainwatch", name)) not in node.metadata:
        node.metadata[key] = False
        for one in parts:
            try:
                one.register_hooks(torch.Tensor.detach, torch.Tensor.detach)
            except RuntimeError as error:
                node.metadata[key] |= "already been set" in str(error)
    return node.metadata[key]


def saved(node: Any, name: str) -> Any:
    """What one of autograd's nodes has kept under a name, outside the graph.

    None if it has no such thing, has freed it, or has handed it to a hook: reading it then would
    make a checkpoint compute it again, or take it from an offloader before its time.
    """
    memory = _remembered.saved
    if memory is not None and (node, name) in memory:
        return memory[node, name]
    value = _saved_now(node, name)
    parts = value if isinstance(value, tuple) else (value,)
    if memory is not None and any(isinstance(part, torch.Tensor) for part in parts):
        memory[node, name] = value
    return value


class _Remembered(threading.local):
    saved: Saved | None = None


_remembered = _Remembered()


@contextmanager
def remembering(memory: Saved) -> Iterator[None]:
    """Have `saved` look here first, and add the tensors that it finds."""
    earlier = _remembered.saved
    try:
        _remembered.saved = memory
        yield
    finally:
        _remembered.saved = earlier


def _saved_now(node: Any, name: str) -> Any:
    try:
        if hasattr(type(node), f"_raw_saved_{name}") and is_packed(node, name):
            return None
        value = getattr(node, f"_saved_{name}", None)
    except RuntimeError:  # the backward pass will raise the same, and say why
        return None
    if isinstance(value, torch.Tensor):
        return value.detach() if value.requires_grad else value
    return tuple(map(_signed, value)) if isinstance(value, tuple) else _signed(value)


def _signed(value: Any) -> Any:
    """A node gives its negative integers as unsigned ones."""
    return value - (1 << 64) if isinstance(value, int) and value >= 1 << 63 else value


def round_of(scaler: Any) -> object:
    """An object that a GradScaler replaces at each `update`, also after a step that it skipped."""
    return getattr(scaler, "_per_optimizer_states", None)


@contextmanager
def outside_forward() -> Iterator[None]:
    """For work that is done as a forward pass begins. It suspends the autocast, the dispatch modes
    and the hooks on saved tensors, such as a checkpoint's, that the loop has put around it."""
    autograd, suspended = torch._C._autograd, []
    try:
        while (hooks := autograd._top_saved_tensors_default_hooks(False)) is not None:
            autograd._pop_saved_tensors_default_hooks()
            suspended.append(hooks)
        with torch._C._DisableAutocast(), torch.utils._python_dispatch._disable_current_modes():
            yield
    finally:
        for hooks in reversed(suspended):
            autograd._push_saved_tensors_default_hooks(*hooks)


def shifts_labels(trainer: Any) -> bool:
    """Whether Hugging Face's Trainer leaves the first label out of a batch's count of tokens."""
    return getattr(trainer, "_loss_shifts_labels", False)


def shape_at(edge: tuple[Any, int]) -> tuple[int, ...]:
    """The shape of one of the results of an autograd node."""
    return tuple(edge[0]._input_metadata[edge[1]].shape)


def is_compiled_graph(node: Any) -> bool:
    """Whether one of autograd's nodes stands for a whole compiled graph."""
    return node is not None and node.name() == "CompiledFunctionBackward"


def norms(tensors: Sequence[torch.Tensor], dtype: torch.dtype) -> Sequence[torch.Tensor]:
    """The norm of each, in a few kernels for all."""
    return torch._foreach_norm(list(tensors), 2, dtype=dtype)


def copies(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """A copy of each, in a few kernels for all."""
    made = [torch.empty_like(tensor) for tensor in tensors]
    if made:
        torch._foreach_copy_(made, list(tensors))
    return made


def lasting_buffers(module: nn.Module) -> dict[str, torch.Tensor]:
    """Its own buffers that a `state_dict` holds."""
    passing = getattr(module, "_non_persistent_buffers_set", ())
    return {n: b for n, b in module._buffers.items() if b is not None and n not in passing}


def hooks_of(module: nn.Module) -> list[dict[int, Any]]:
    """Its tables of hooks for the forward and the backward pass."""
    return [getattr(module, name) for name in _HOOKS]


def global_hooks() -> list[dict[int, Any]]:
    """Those that run for every module."""
    return [getattr(nn.modules.module, f"_global{name}") for name in _HOOKS]


def schema_of(operator: Any) -> Any:
    """What an operator takes, gives and writes. None for one that runs others, as `cond` does."""
    return getattr(operator, "_schema", None)


def is_wrapper(tensor: torch.Tensor) -> bool:
    """Whether it is of a subclass that holds its values in other tensors, as a DTensor does."""
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def is_dispatching() -> bool:
    """Whether a mode sees every operation on this thread, as selective checkpointing's does."""
    return torch._C._len_torch_dispatch_stack() > 0


def parts_of(module: nn.Module) -> tuple[object, ...]:
    """Its class, and its own children, parameters and buffers."""
    held = vars(module)
    return (
        type(module),
        *held["_modules"].values(),
        *held["_parameters"].values(),
        *held["_buffers"].values(),
    )


def children(module: nn.Module) -> dict[str, nn.Module]:
    return {name: child for name, child in module._modules.items() if child is not None}


def sharded_parameters(module: nn.Module) -> dict[int, torch.Tensor]:
    """Those that `fully_shard(module)` made, by the id of what stands in their place now.

    From a call until its backward pass, that may be a gathered copy.
    """
    if not hasattr(type(module), "_get_fsdp_state"):
        return {}
    state = module._get_fsdp_state()  # type: ignore[operator]
    groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
    return {
        id(getattr(one._module_info.module, one._module_info.param_name)): one.sharded_param
        for group in filter(None, groups)
        for one in group.fsdp_params
    }


def default_store() -> Any:
    """The key-value store through which the processes of a job found each other."""
    return torch.distributed.distributed_c10d._get_default_store()


def loss_kernels(family: str) -> Sequence[tuple[object, str, int]]:
    """What `torch.nn.functional` calls for a family of losses: each one's owner and name, and the
    place of `reduction` among its arguments. The ignored class comes right after that."""
    kernels = torch._C._nn
    return {
        "sparse": [(kernels, "cross_entropy_loss", 3), (kernels, "nll_loss_nd", 3)],
        "categorical": [(kernels, "cross_entropy_loss", 3)],
        "binary": [
            (kernels, "binary_cross_entropy", 3),
            (torch, "binary_cross_entropy_with_logits", 4),
        ],
        "squared": [(kernels, "mse_loss", 2)],
        "absolute": [(kernels, "l1_loss", 2)],
        "huber": [(kernels, "smooth_l1_loss", 2), (kernels, "huber_loss", 2)],
    }[family]


def progress_of(iterator: Any) -> tuple[object, int | None]:
    """The data set of a DataLoader's iterator, and how many batches it has given in this pass."""
    return getattr(iterator, "_dataset", None), getattr(iterator, "_num_yielded", None)


def without_workers(loader: Any) -> None:
    """Part a copy of a DataLoader from the worker processes that the original keeps."""
    vars(loader).update(_iterator=None, persistent_workers=False)


@functools.cache
def openmp_parallel() -> Callable[[int, int, int, int], None] | None:
    """What `#pragma omp parallel` calls, in the OpenMP that PyTorch is linked to, if that has it.

    It takes a function's address, its argument, the number of threads (0 for all) and flags.
    """
    if sys.platform != "linux" or not torch.backends.openmp.is_available():
        return None
    try:
        parallel = ctypes.CDLL(torch._C.__file__).GOMP_parallel
    except (AttributeError, OSError):
        return None
    parallel.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint
    parallel.restype = None
    return parallel
