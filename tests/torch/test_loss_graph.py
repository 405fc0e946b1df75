"""Losses as people write them, read from autograd's graph."""

import pytest
import torch
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from trainwatch_widgets.frameworks.torch.loss.late import LateLosses
from trainwatch_widgets.frameworks.torch.loss.layouts import mark

RANDOM = torch.Generator().manual_seed(0)
Y = torch.randint(5, (3, 4), generator=RANDOM)
KEPT = torch.rand(3, 4, generator=RANDOM) < 0.7
MASKED = Y.masked_fill(~KEPT, -100)
SOFT = torch.rand(3, 5, generator=RANDOM).softmax(1)


def output(*shape):
    made = torch.randn(*shape, generator=RANDOM, requires_grad=True) * 1
    mark(made, "output")
    return made


def read(loss, values=lambda _: None, thorough=False):
    return LateLosses(values).take(loss, True, thorough).reading


def flat(logits, y, **options):
    return F.cross_entropy(logits.reshape(-1, 5).double(), y.flatten(), **options)


def each(logits):
    return flat(logits, Y, reduction="none").view(3, 4)


def picked(logits):
    return -logits.log_softmax(-1).gather(-1, Y[..., None]).squeeze(-1)


SHIFTED = F.pad(Y[:, 1:], (0, 1), value=-100)
TOKENS = {
    "flattened": (lambda out: flat(out, MASKED), MASKED),
    "classes second": (lambda out: F.cross_entropy(out.transpose(1, 2), Y), Y),
    "time first": (lambda out: flat(out.permute(1, 0, 2), Y.T), Y),
    "shifted": (lambda out: flat(out[:, :-1], Y[:, 1:]), SHIFTED),
    "summed over a count": (lambda out: flat(out, MASKED, reduction="sum") / KEPT.sum(), MASKED),
    "times a mask": (lambda out: (each(out) * KEPT.float()).sum() / KEPT.sum(), MASKED),
    "indexed by a mask": (lambda out: each(out)[KEPT].mean(), MASKED),
    "where": (lambda out: torch.where(KEPT, each(out), 0).sum() / KEPT.sum(), MASKED),
    "filled": (lambda out: picked(out).masked_fill(~KEPT, 0).sum() / KEPT.sum(), MASKED),
    "by hand": (lambda out: picked(out).mean(), Y),
    "nll": (lambda out: F.nll_loss(out.log_softmax(-1).view(-1, 5), Y.flatten()), Y),
}


@pytest.mark.parametrize("name", TOKENS)
def test_targets_come_in_the_layout_of_the_output_with_the_factor_of_their_mean(name):
    (function, expected), out = TOKENS[name], output(3, 4, 5)
    reading = read(loss := function(out) / 4)
    term = reading.main
    assert (term.family, term.output, term.class_axis, term.from_logits) == (
        *("sparse", "output", 2, True),
    )
    assert torch.equal(term.targets, expected) and not (reading.has_others or term.is_misused)
    mean = flat(out, expected) * term.path.coefficient * term.count
    assert mean.item() == pytest.approx(loss.item(), 1e-5) and reading.division.divisor == 4
    loss.backward()  # the reading has used nothing up


@pytest.mark.parametrize("name", TOKENS)
def test_a_loss_like_the_last_is_read_only_when_asked_for_after_its_backward_pass(name):
    (function, expected), late = TOKENS[name], LateLosses(lambda _: None)
    late.take(function(output(3, 4, 5)) / 2, now=True)
    out = output(3, 4, 5)
    taken = late.take(loss := function(out) / 4, now=False)
    loss.backward()
    assert "reading" not in vars(taken) and taken.division.divisor == 4
    term = taken.reading.main
    assert torch.equal(term.targets, expected)
    mean = flat(out, expected) * term.path.coefficient * term.count
    assert mean.item() == pytest.approx(loss.item(), 1e-5)


@pytest.mark.parametrize("earlier", TOKENS)
def test_a_loss_of_another_form_is_not_lost(earlier):
    for function, expected in TOKENS.values():
        late = LateLosses(lambda _: None)
        late.take(TOKENS[earlier][0](output(3, 4, 5)), now=True)
        taken = late.take(loss := function(output(3, 4, 5)), now=False)
        loss.backward()
        assert torch.equal(taken.reading.main.targets, expected)


@pytest.mark.parametrize(
    ("function", "family", "from_logits"),
    [
        (F.mse_loss, "squared", None),
        (lambda out, y: F.mse_loss(y, out), "squared", None),
        (lambda out, y: ((out - y) ** 2).mean(), "squared", None),
        (lambda out, y: (y - out).abs().mean(), "absolute", None),
        (F.l1_loss, "absolute", None),
        (F.smooth_l1_loss, "huber", None),
        (F.huber_loss, "huber", None),
        (F.binary_cross_entropy_with_logits, "binary", True),
        (lambda out, y: F.binary_cross_entropy(out.sigmoid(), y), "binary", True),
        (F.cross_entropy, "categorical", True),
    ],
)
def test_targets_that_are_floats(function, family, from_logits):
    out = output(3, 5)
    term = read(function(out, SOFT), lambda label: out.detach()).main
    assert (term.family, term.from_logits, term.output) == (family, from_logits, "output")
    torch.testing.assert_close(term.targets, SOFT)
    assert term.is_mean or family == "categorical"
    assert term.is_exact and term.path.coefficient * term.count == pytest.approx(1)


def test_smoothing_is_part_of_the_cross_entropy():
    reading = read(flat(output(3, 4, 5), MASKED, label_smoothing=0.2))
    assert not reading.has_others and reading.main.smoothing is not None


def test_a_penalty_on_weights_is_told_from_a_term_that_reads_the_output():
    out, weight = output(3, 4, 5), torch.ones(3, requires_grad=True)
    penalised = read(flat(out, Y) + 0.1 * weight.square().sum(), thorough=True)
    assert penalised.has_others and penalised.others_are_penalties
    assert not read(flat(out, Y) + out.logsumexp(-1).mean(), thorough=True).others_are_penalties
    assert read(flat(out, Y) + flat(out, MASKED)).main is None


@pytest.mark.filterwarnings("ignore:Using a target size")
def test_misuse_is_flagged():
    assert read(F.nll_loss(output(3, 5), Y[:, 0])).main.is_misused
    assert read(F.cross_entropy(output(3, 5).softmax(1), Y[:, 0])).main.is_misused
    term = read(F.mse_loss(output(3, 1), SOFT[:, 0])).main
    assert term.is_misused and torch.equal(term.targets, SOFT[:, 0])


def test_a_checkpoint_is_not_made_to_run_again():
    calls = []
    loss = checkpoint(lambda x: calls.append(1) or flat(x, Y), output(3, 4, 5), use_reentrant=False)
    assert read(loss).main is None and len(calls) == 1
