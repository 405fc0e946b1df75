"""Fails clearly when a private name in `frameworks/torch/private.py` has moved."""

import lightning
import torch
from lightning.pytorch.strategies.strategy import _ForwardRedirection
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp.fully_sharded_data_parallel import FSDP_WRAPPED_MODULE
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from trainwatch_widgets.frameworks.torch import private


def test_a_modules_call_can_be_taken_over():
    module = nn.ReLU()
    vars(module)[private.CALL] = lambda x: (private.called_module(), private.plain_call(module)(x))
    assert module(torch.tensor(-1.0)) == (module, 0)


def test_where_modules_keep_their_parts():
    norm = nn.BatchNorm1d(2)
    norm.register_buffer("passing", torch.ones(1), persistent=False)
    assert [*vars(norm)[private.PARAMETERS]] == ["weight", "bias"]
    assert dict(norm.named_buffers()).keys() - private.lasting_buffers(norm).keys() == {"passing"}
    assert private.children(torch.compile(norm, backend="eager")) == {private.COMPILED: norm}
    assert private.children(checkpoint_wrapper(norm)) == {private.CHECKPOINTED: norm}
    assert private.parts_of(norm)[:3] == (nn.BatchNorm1d, norm.weight, norm.bias)
    assert private.SHARDED == FSDP_WRAPPED_MODULE


def test_base_classes():
    assert issubclass(nn.MSELoss, private.Loss) and issubclass(nn.Dropout2d, private.Dropout)
    assert issubclass(nn.SyncBatchNorm, private.BatchNorm)
    assert issubclass(nn.ConvTranspose1d, private.Convolution)


def test_the_compiler():
    def add(x):
        return x + 1

    graphs = []
    compiled = torch.compile(add, backend="aot_eager")
    assert private.is_compiled(compiled) and not private.is_compiled(add)
    assert private.is_compiled_graph(compiled(torch.ones(1, requires_grad=True)).grad_fn)
    assert private.set_compiler(None) is None
    hook = private.outside_compiler(lambda x: graphs.append(torch.compiler.is_compiling()))
    hook(1)
    assert graphs == [False]


def test_autograd():
    x, events = torch.ones(2, 2, requires_grad=True), []
    y = x.relu()
    assert torch.equal(private.saved_result(y.grad_fn), y) and private.base_of(y.view(4)) is y
    assert private.saved_result(checkpoint(torch.relu, x, use_reentrant=False).grad_fn) is None

    def hook(gradient):
        events.append(private.is_in_backward())
        private.after_backward(lambda: events.append(x.grad is not None))

    y.register_hook(hook)
    y.sum().backward()
    assert events == [True, True] and not private.is_in_backward()
    assert private.version(torch.ones(1).add_(1)) == 1
    assert private.norms([x.grad], torch.float32)[0] == 2


def test_what_a_node_has_saved():
    loss = nn.functional.nll_loss(torch.ones(2, 3, requires_grad=True) * 1, y := torch.arange(2))
    assert torch.equal(private.saved(loss.grad_fn, "target"), y)
    assert private.saved(loss.grad_fn, "ignore_index") == -100
    assert private.shape_at(loss.grad_fn.next_functions[0]) == (2, 3)


def test_mixed_precision():
    scaler, weight = torch.amp.GradScaler("cpu"), torch.ones(1, 1, requires_grad=True)
    scaler.scale(weight.sum()).backward()
    before = private.round_of(scaler)
    scaler.step(torch.optim.SGD([weight]))
    assert private.round_of(scaler) is before
    scaler.update()
    assert private.round_of(scaler) is not before


def test_work_outside_the_forward_pass():
    weight, packed = torch.ones(1, 1, requires_grad=True), []
    with torch.autocast("cpu"), torch.autograd.graph.saved_tensors_hooks(packed.append, print):
        with private.outside_forward():
            assert (weight @ weight).dtype is torch.float32 and not packed
        assert (weight @ weight).dtype is torch.bfloat16 and packed


def test_the_users_of_a_storage_are_counted():
    tensor = torch.ones(2)
    alone, view = private.users_of(storage := tensor.untyped_storage()), tensor[1:]
    assert private.users_of(storage) == alone + 1
    del view
    assert private.users_of(storage) == alone


def test_clipping_measures_through_a_name_that_can_be_replaced(monkeypatch):
    weight, given = torch.ones(1, requires_grad=True), []
    weight.grad = torch.ones(1)
    monkeypatch.setattr(*private.TOTAL_NORM, lambda *args: given.extend(args) or torch.ones(()))
    nn.utils.clip_grad_norm_([weight], 1)
    assert given[0][0] is weight.grad and given[1] == 2


def test_transforms():
    seen = []
    torch.vmap(lambda x: seen.append(private.is_transformed()) or x)(torch.ones(2))
    assert seen == [True] and not private.is_transformed()


def test_a_loaders_workers_and_the_jobs_store():
    assert {"_iterator", "persistent_workers"} <= vars(DataLoader([1])).keys()
    assert callable(torch.distributed.distributed_c10d._get_default_store)


def test_lightning():
    module = nn.ReLU()
    assert hasattr(lightning.Trainer, private.LIGHTNING_FIT) and not private.is_redirected(module)
    assert _ForwardRedirection()(lambda: private.is_redirected(module), module, "training_step")


def test_what_taps_and_extra_passes_need():
    module = nn.ReLU()
    module.register_forward_hook(print)
    assert private.moved() == [] and private.global_hooks() == [{}] * 4
    assert [hook for table in private.hooks_of(module) for hook in table.values()] == [print]
    assert private.schema_of(torch.ops.aten.add_.Tensor).arguments[0].alias_info.is_write
    assert not private.is_wrapper(nn.Parameter(torch.ones(1)))


def test_a_loaders_iterator_says_where_it_stands():
    iterator = iter(DataLoader(data := [1, 2, 3]))
    next(iterator)
    assert type(iterator).__next__ is private.LoaderIterator.__next__
    assert private.progress_of(iterator) == (data, 1)
