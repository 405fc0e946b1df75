"""What an unsampled step costs is charged to the budget, once."""

import pytest

import trainwatch_widgets as tw
from tests.torch import small
from trainwatch_widgets.frameworks.torch.loop import backward, follower, optimizers
from trainwatch_widgets.frameworks.torch.loop.calls import Calls
from trainwatch_widgets.frameworks.torch.loop.loss_reader import LossReader

HOUR = 3600


@pytest.mark.parametrize(
    ("owner", "name"),
    [(Calls, "enter"), (Calls, "leave"), (LossReader, "read"), (optimizers, "gradient_norm")],
)
def test_work_inside_the_models_own_passes_is_counted(monkeypatch, owner, name):
    work, calls = getattr(owner, name), []
    for module in (follower, backward):
        monkeypatch.setattr(module, "perf_counter", lambda: 1 + HOUR * len(calls))
    model, (first, second) = small.mlp(), small.batches(2)
    optimizer = small.sgd(model)
    with tw.TorchWatch(model, optimizer, every=100) as watch:
        watch.step(small.step(model, optimizer, *first, 0))
        monkeypatch.setattr(owner, name, lambda *args: calls.append(name) or work(*args))
        watch.step(small.step(model, optimizer, *second, 1))
        assert round(watch._recorder.pacer.ours / HOUR) == len(calls) == 1
