"""The gradient's norm is that before clipping, whether we work it out or the loop does."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import clip_grad_norm_

from tests.torch import small
from trainwatch_widgets.frameworks.torch import private
from trainwatch_widgets.frameworks.torch.loop import follower, optimizers

STEPS, LATE = 60, 40


def train(between):
    """The recorded norms by step, and the true ones."""
    true = {}

    def step(model, optimizer, x, y, number):
        (loss := F.cross_entropy(model(x), y)).backward()
        true[number] = torch.cat([p.grad.double().ravel() for p in model.parameters()]).norm()
        between(model, number)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    curve = small.watched(small.mlp(), small.batches(STEPS), step, every=50).metric(
        "gradient_norm", "batch"
    )
    np.testing.assert_allclose(curve.values, [true[step] for step in curve.steps], 1e-5)
    return curve.steps.tolist()


def clip(model, number):
    clip_grad_norm_(model.parameters(), 0.05)


def halve(model, through_data=False):
    for weight in model.parameters():
        (weight.grad.data if through_data else weight.grad).div_(2)


def test_a_loop_that_clips_is_soon_left_to_measure(monkeypatch):
    calls, measure, original = [], optimizers.gradient_norm, getattr(*private.TOTAL_NORM)
    monkeypatch.setattr(optimizers, "gradient_norm", lambda x: calls.append(1) or measure(x))
    monkeypatch.setattr(follower, "gradient_norm", measure)  # which learns how the loop clips
    assert train(clip) == [*range(STEPS)]
    assert len(calls) < 20 and getattr(*private.TOTAL_NORM) is original


LOOPS = {
    "only the head": lambda m, n: clip(m[-1], n),
    "each layer": lambda m, n: [clip(m[0], n), clip(m[-1], n)],
    "another norm": lambda m, n: clip_grad_norm_(m.parameters(), 0.05, norm_type=1),
    "scaled first": lambda m, n: [halve(m), clip(m, n)],
    "scaled unseen": lambda m, n: [halve(m, through_data=True), clip(m, n)],
    "twice": lambda m, n: [clip(m, n), clip(m, n)],
    "no longer": lambda m, n: n >= LATE or clip(m, n),
    "later only the head": lambda m, n: clip(m if n < LATE else m[-1], n),
    "later dropped": lambda m, n: clip(m, n) if n != LATE else m.zero_grad(),
    "later another norm": lambda m, n: clip_grad_norm_(m.parameters(), 0.05, 2 if n < LATE else 1),
    "later by value": lambda m, n: (
        clip(m, n) if n < LATE else nn.utils.clip_grad_value_(m.parameters(), 0.01)
    ),
}


@pytest.mark.parametrize("name", LOOPS)
def test_other_clipping_is_not_taken_for_the_norm(name):
    lost = [LATE] if name == "later by value" else []
    assert train(LOOPS[name]) == [step for step in range(STEPS) if step not in lost]


def test_clipping_can_be_compiled_as_without_a_watch():
    whole = torch.__version__ >= "2.13"  # 2.8 cannot do that in one graph
    compiled = torch.compile(lambda p: clip_grad_norm_(p, 0.05), fullgraph=whole, backend="eager")
    assert train(lambda model, _: compiled([*model.parameters()])) == [*range(STEPS)]
