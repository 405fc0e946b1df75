"""Frames that replay a plan, in the last frame's memory, are still those of their own steps."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import trainwatch_widgets as tw
from tests.torch import small
from trainwatch_widgets.frameworks.torch.capture import maker
from trainwatch_widgets.frameworks.torch.capture.spares import Spares
from trainwatch_widgets.frameworks.torch.structure import links, tree


def wide():
    torch.manual_seed(0)
    hidden = nn.Linear(6, 128), nn.ReLU(inplace=True), nn.Linear(128, 128), nn.Tanh()
    return nn.Sequential(*hidden, nn.Linear(128, 3))


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.inner, self.head = nn.Linear(6, 8), nn.Linear(8, 8), nn.Linear(8, 3)
        self.function, self.skips = F.gelu, False

    def forward(self, x):
        x = self.first(x)
        return self.head(x if self.skips else x + self.inner(self.function(x)))


def test_every_frame_is_what_autograd_gives_whatever_the_batchs_size():
    model, expected = wide(), []
    data = [small.batches(n + 1, size=(96, 96, 70, 200)[n % 4])[n] for n in range(12)]

    def step(trained, optimizer, x, y, number):
        if trained is not model:
            expected.append(small.by_autograd(trained, x, y))
        return small.step(trained, optimizer, x, y, number)

    run = small.watched(model, data, step)
    for frame, tensors in enumerate(expected):
        small.assert_frame(run, frame, tensors)


def test_kept_tensors_and_the_first_weights_outlive_later_frames():
    model, data = wide(), small.batches(6, size=96)
    first, optimizer = copy.deepcopy(model), small.sgd(model)
    with tw.TorchWatch(model, optimizer, every=1, keep=tw.Keep(steps=[0])) as watch:
        small.train(model, optimizer, data[:5], watch)
        moved = (model[2].weight - first[2].weight).norm() / first[2].weight.norm()
        small.train(model, optimizer, data[5:], watch)
    output = first[0](data[0][0]).detach()
    np.testing.assert_array_equal(watch.kept[0]["activation"]["0"], output)
    assert watch.run.series("weight", "2/weight", "distance")[-1] == pytest.approx(
        moved.item(), 1e-4
    )


@pytest.mark.parametrize("hold", [lambda x: x, lambda x: x[1:], torch.Tensor.numpy, None])
def test_memory_is_used_again_only_once_nothing_refers_to_it(hold):
    spares, values = Spares(), torch.ones(1 << 14)
    spares.begin(values.nbytes)
    made = spares.copy(values)
    address, held = made.data_ptr(), hold and hold(made)
    del made
    spares.begin(values.nbytes)
    assert (spares.copy(values * 2).data_ptr() == address) == (hold is None)
    assert hold is None or (held == 1).all()


def test_no_more_memory_stays_than_there_is_room_for():
    spares, values = Spares(), torch.ones(1 << 14)
    for room, count in [(3, 3), (1, 1), (0, 0)]:
        spares.begin(room * values.nbytes)
        spares.copies([values] * 5)
        spares.end()
        assert len(spares._kept) == count


def test_a_steady_model_is_worked_out_only_at_first(monkeypatch):
    model, counts = Residual(), {}
    optimizer, data = small.sgd(model), small.batches(15)
    with tw.TorchWatch(model, optimizer, every=1) as watch:
        small.train(model, optimizer, data[:10], watch)
        for owner, name in [(tree, "walk"), (maker._Draft, "__init__"), (links.Links, "_walk")]:

            def counted(*args, work=getattr(owner, name), name=name):  # noqa: B008
                counts[name] = counts.get(name, 0) + 1
                return work(*args)

            monkeypatch.setattr(owner, name, counted)
        small.train(model, optimizer, data[10:], watch)
        assert counts == {}
        model.head = nn.Linear(8, 3)
        model.function = torch.relu
        small.train(model, optimizer, data[:1], watch)
        assert counts.keys() == {"walk", "__init__", "_walk"}


def test_a_change_of_wiring_shows_in_that_very_frame():
    def step(model, optimizer, x, y, number):
        model.function, model.skips = F.relu if number >= 11 else F.gelu, number == 13
        return small.step(model, optimizer, x, y, number)

    run = small.watched(Residual(), small.batches(15), step)
    is_measured = {n: np.isfinite(run.series("activation", n)) for n in ("first.relu", "inner")}
    assert np.flatnonzero(is_measured["first.relu"]).tolist() == [11, 12, 14]
    assert np.flatnonzero(~is_measured["inner"]).tolist() == [13]
