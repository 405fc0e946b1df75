"""Several GPUs, streams, offloaded and quantised weights, with the CPU standing in."""

import copy
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from accelerate import cpu_offload
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils.checkpoint import checkpoint

import trainwatch_widgets as tw
from tests.conformance import stand_ins
from tests.torch import small, trainers
from trainwatch_widgets.frameworks.torch import tensors
from trainwatch_widgets.frameworks.torch.loop import optimizers, scalars
from trainwatch_widgets.frameworks.torch.tensors import TENSORS
from trainwatch_widgets.reduce.transfer import fetch_later

DATA = small.batches(4)


def test_the_mps_stand_in_knows_what_mps_lacks():
    assert "take" in stand_ins.lacking_on_mps() and "index_select" not in stand_ins.lacking_on_mps()


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1)])
def test_a_sample_is_taken_from_any_layout(order):
    x, places = torch.randn(4, 5, 6), torch.tensor([0, 7, 59, 119])
    sample = TENSORS.math.sample(x.permute(order)[None], places)
    assert sample.tolist() == [x.flatten()[places].tolist()]


def test_a_steps_numbers_may_lie_on_different_devices():
    """Fake tensors hold no values, but raise where an operator mixes two devices."""
    with FakeTensorMode():
        first, second = (torch.ones((), device=f"cuda:{number}") for number in (0, 1))
        logs = [SimpleNamespace(rate=0.1, has_stepped=True, overflow=x) for x in (first, second)]
        norm = optimizers.unscaled_norm([first, second, 2.0], scale=second)
        found = scalars.joined(scalars.collect(second, norm, first, logs, True, {"kl": first}))
        with pytest.raises(RuntimeError, match="devices"):
            first + second
    assert found.values.shape == (5,)


def test_the_fetching_thread_waits_for_the_stream_that_trains(monkeypatch):
    values, threads = torch.zeros(3), {}

    def record_event():
        threads["recorded"] = threading.get_ident()
        return SimpleNamespace(synchronize=finish_the_streams_work)

    def finish_the_streams_work():
        threads["waited"] = threading.get_ident()
        values.fill_(7)

    stream = SimpleNamespace(record_event=record_event)
    monkeypatch.setattr(tensors, "kind_of", lambda device: "cuda")
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: stream)
    monkeypatch.setattr(type(TENSORS), "is_on_device", lambda *_: True)
    monkeypatch.setattr(type(TENSORS.math), "concat", lambda _, vectors: values)
    assert fetch_later(TENSORS, [values]).result()[0].tolist() == [7, 7, 7]
    assert threads["recorded"] == threading.get_ident() != threads["waited"]


def test_a_watch_made_before_the_model_moves_does_not_wait_for_the_device(monkeypatch):
    model, reads = small.mlp(), []
    optimizer, read = small.sgd(model), torch.Tensor.__float__
    with tw.TorchWatch(model, optimizer, every=100) as watch:
        monkeypatch.setattr(type(TENSORS), "is_on_device", lambda _, x: torch.is_tensor(x))
        small.train(model, optimizer, DATA[:1], watch)
        monkeypatch.setattr(torch.Tensor, "__float__", lambda x: reads.append(x) or read(x))
        small.train(model, optimizer, DATA, watch)
        assert reads == []


def test_data_parallel_gives_the_numbers_of_one_device():
    def step(model, optimizer, x, y, number):
        (loss := model(x, labels=y)["loss"]).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    run = small.watched(stand_ins.SpreadOverTwo(trainers.Scored(small.mlp())), DATA, step)
    small.assert_same_run(run, small.watched(small.mlp(), DATA), "net/")


def test_hooks_may_run_on_autograds_own_thread(monkeypatch):
    class Checkpointed(nn.Sequential):
        def forward(self, x):
            return self[2](checkpoint(self[1], self[0](x).clone(), use_reentrant=True))

    def run():
        torch.manual_seed(0)
        model = Checkpointed(nn.Linear(6, 12), nn.Linear(12, 12), nn.Linear(12, 3))
        with tw.TorchWatch(model, optimizer := small.sgd(model), every=1) as watch:
            for batch in DATA:
                tw.inspect(model, *DATA[0], loss="cross_entropy")
                small.train(model, optimizer, [batch], watch)
        return watch.run

    expected = run()
    stand_ins.run_backward_on_another_thread(monkeypatch)
    small.assert_same_run(run(), expected)


def test_an_offloaded_weight_is_skipped_and_the_rest_is_recorded():
    model = small.mlp()
    model[0].requires_grad_(False)
    expected = small.watched(copy.deepcopy(model), DATA)
    cpu_offload(model[0], torch.device("cpu"))
    with tw.TorchWatch(model, optimizer := small.sgd(model[2]), every=1, probe=DATA[0]) as watch:
        small.train(model, optimizer, DATA, watch)
    for kind, name in (("activation", "0"), ("update", "2/weight")):
        np.testing.assert_allclose(watch.run.series(kind, name), expected.series(kind, name), 1e-5)
    assert "offloaded" in watch.run.skipped["0/weight"] and watch.run.notices == []


class Packed(nn.Parameter):
    """As bitsandbytes keeps 4-bit weights: two in a byte, with their shape in an attribute."""


class PackedLinear(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = Packed(torch.arange(72, dtype=torch.uint8), requires_grad=False)
        self.weight.quant_state = SimpleNamespace(shape=(12, 12))

    def forward(self, x):
        values = torch.stack([self.weight.data >> 4, self.weight.data & 15])
        return x @ (values.reshape(self.weight.quant_state.shape) / 50)


def test_quantised_weights_are_counted_whole_and_can_be_probed():
    model = small.mlp(PackedLinear())
    with tw.TorchWatch(model, optimizer := small.sgd(model), probe=DATA[0]) as watch:
        small.train(model, optimizer, DATA, watch)
    layers = {layer.name: layer for layer in tw.run.store_of(watch.run).schema.layers}
    assert layers["1"].parameters == 144 and watch.run.notices == []
    assert watch.run.activity("2", "probe").channels.shape[-1] == 12
