"""Steps that only leave their numbers in a buffer give the Run that steps seen one by one give."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import trainwatch_widgets as tw
from tests.torch import small
from trainwatch_widgets.evidence import examination
from trainwatch_widgets.evidence.examination import Examination
from trainwatch_widgets.evidence.facts import FactWriter
from trainwatch_widgets.record.recorder import Recorder

STEPS, EPOCH, ODD = 420, 140, 367


def noisy():
    generator = torch.Generator().manual_seed(3)
    return [
        (x, y.where(torch.rand(len(y), generator=generator) < 0.9, 0))
        for x, y in small.batches(STEPS)
    ]


class Root(nn.Module):
    def forward(self, x):
        return x + 1e-3 * (x + 1000).sqrt()


def train(data, step=small.step, **options):
    model = small.mlp(Root(), nn.Dropout(0.1))
    optimizer = small.sgd(model)
    with tw.TorchWatch(model, optimizer, **{"every": 200, **options}) as watch:
        for number, (x, y) in enumerate(data):
            watch.step(step(model, optimizer, x, y, number))
            if watch.stop_training:
                break
            if (number + 1) % EPOCH == 0:
                with torch.no_grad():
                    x, y = data[0][0] + 0.01, data[0][1]
                    watch.end_epoch({"val_loss": F.cross_entropy(model.eval()(x), y)})
                model.train()
    return watch


@pytest.fixture
def deferred(monkeypatch):
    steps, defer = [], Recorder.defer
    monkeypatch.setattr(Recorder, "defer", lambda r, *a: steps.append(r.step) or defer(r, *a))
    return steps


def facts(watch):
    """But for the predictions, since how many are compared depends on the clock, and for the
    examinations, which take other batches."""
    return {**FactWriter(watch.run._store).known, "predictions": None, "examinations": None}


def spiked():
    data = noisy()
    data[ODD] = data[ODD][0] * 30, (data[ODD][1] + 1) % 3
    return data


@pytest.mark.parametrize(
    ("data", "step"), [(noisy, small.step), (spiked, small.step), (noisy, small.accumulating(7))]
)
def test_the_run_is_the_same(monkeypatch, deferred, data, step):
    watch = train(data(), step)
    assert len(deferred) > 0.7 * (STEPS - 256)
    monkeypatch.setattr(Recorder, "can_defer", lambda *_: False)
    twin = train(data(), step)
    run, expected = watch.run, twin.run
    small.assert_same_run(run, expected, tolerance=0)
    for name, per in [("learning_rate", "batch"), ("loss", "epoch"), ("val_loss", "epoch")]:
        np.testing.assert_array_equal(*(one.metric(name, per).values for one in (run, expected)))
    assert facts(watch) == facts(twin) and run.checks == expected.checks
    assert run._store.documents.get("updates") == expected._store.documents.get("updates")
    worst = [[(b.step, b.batch[1].tolist()) for b in one.worst_batches] for one in (watch, twin)]
    assert worst[0] == worst[1] and (data is noisy or worst[0][0][0] == ODD)


def test_the_model_is_examined_on_batches_that_were_not_chosen_by_their_loss(monkeypatch):
    data, examined, scores = spiked(), [], Examination._scores
    monkeypatch.setattr(Examination, "_scores", lambda e, b: examined.extend(b) or scores(e, b))
    monkeypatch.setattr(examination, "_FAILING", 0)
    train(data)
    steps = {n for n, (x, _) in enumerate(data) if any(torch.equal(x, b.x) for b in examined)}
    assert {step for step in steps if step >= 280} == {*range(288, STEPS, 16)}


def test_every_steps_loss_and_norm_are_there_whenever_the_run_is_read(deferred):
    model, losses, norms = small.mlp(), [], []
    optimizer = small.sgd(model)
    with tw.TorchWatch(model, optimizer) as watch:
        for number, (x, y) in enumerate(noisy()):
            (loss := F.cross_entropy(model(x), y)).backward()
            losses.append(loss.item())
            norms.append(torch.cat([p.grad.double().ravel() for p in model.parameters()]).norm())
            optimizer.step()
            optimizer.zero_grad()
            watch.step(loss)
            if number % 50 == 49:
                np.testing.assert_allclose(watch.run.metric("loss", "batch").values, losses, 1e-7)
    np.testing.assert_allclose(watch.run.metric("gradient_norm", "batch").values, norms, 1e-6)
    assert deferred


def clipping(model, optimizer, x, y, number):
    (loss := F.cross_entropy(model(x), y)).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    optimizer.step()
    optimizer.zero_grad()
    return loss


@pytest.mark.parametrize("step", [small.step, clipping])
@pytest.mark.parametrize("source", ["input", "layer"])
def test_a_nan_among_deferred_steps_is_traced_and_stops_training_at_once(deferred, source, step):
    data = noisy()
    data[ODD][0][5, :] = torch.nan if source == "input" else 1e6
    watch = train(data, step, stop_on="non_finite")
    origin = facts(watch)["origin"]
    assert (origin["step"], origin["exact"], watch.run.info["step"]) == (ODD, True, ODD)
    assert origin["layer"] == (None if source == "input" else "1") and ODD - 1 in deferred
    np.testing.assert_array_equal(watch.bad_batch[0], data[ODD][0])


def test_a_nan_that_only_the_gradient_shows_stops_training_at_once():
    def step(model, optimizer, x, y, number):
        loss = F.cross_entropy(output := model(x), y)
        (loss + (output * 0).abs().sum().sqrt() if number == ODD else loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    run = train(noisy(), step, stop_on="non_finite").run
    assert [(f.kind, f.step) for f in run.findings] == [("non_finite", ODD)]
    assert run.info["step"] == ODD


def test_a_layer_unfrozen_in_no_optimizer_is_found_though_no_frame_is_due():
    model = small.mlp()
    model[0].requires_grad_(False)
    optimizer, data = small.sgd(model[-1]), noisy()
    with tw.TorchWatch(model, optimizer, budget=1e-6) as watch:
        small.train(model, optimizer, data[:ODD], watch)
        model[0].requires_grad_(True)
        small.train(model, optimizer, data[ODD:], watch)
    (found,) = [f for f in watch.run.findings if f.kind == "loop_mistake"]
    assert found.evidence["mistake"] == "unfrozen" and ODD <= found.step <= ODD + 16


def test_a_corrupt_batch_of_a_few_sequences_is_a_spike():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(40, 8), nn.Linear(8, 40))
    optimizer, tokens = torch.optim.Adam(model.parameters(), 0.03), torch.randint(20, (100, 8, 64))
    with tw.TorchWatch(model, optimizer) as watch:
        for number, x in enumerate(tokens):
            y = x % 4 * 5 + torch.randint(5, x.shape)
            y[:3] += 20 * (number == 90)
            (loss := F.cross_entropy(model(x).flatten(0, 1), y.flatten())).backward()
            optimizer.step()
            optimizer.zero_grad()
            watch.step(loss)
    losses = watch.run.metric("loss", "batch").values
    assert losses[90] - losses[89] < 4 * 0.4 * np.log(20)  # which 8 single labels could add
    assert [f.step for f in watch.run.findings if f.kind == "loss_spike"] == [90]


def test_a_step_without_an_update_has_its_own_rate():
    def step(model, optimizer, x, y, number):
        loss = small.accumulating(2)(model, optimizer, x, y, number)
        optimizer.param_groups[0]["lr"] /= 2
        return loss

    rates = small.watched(small.mlp(), small.batches(4), step).metric("learning_rate", "batch")
    np.testing.assert_allclose(rates.values, [0.1, 0.05, 0.025, 0.0125])
