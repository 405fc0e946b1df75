"""The pacer, on a clock that the test turns."""

from itertools import pairwise

import pytest

from trainwatch_widgets.record.cadence import Cadence
from trainwatch_widgets.record.pacer import Pacer


def simulate(step_time, frame_time, fits=1, steps=20_000, trace_time=30.0):
    pacer, clock, frames = Pacer("auto", 0.02), 0.0, []
    for fit in range(fits):
        pacer.begin_fit(fit * steps)
        pacer.last_step = (fit + 1) * steps - 1
        for step in range(fit * steps, (fit + 1) * steps):
            seconds = step_time(step) if step else trace_time
            due = pacer.steps_until_frame(step, clock) == 0
            clock += seconds + frame_time * due
            if due:
                frames.append(step)
                pacer.framed(
                    step, clock, pacer.sampled_step(seconds) + frame_time if step else None
                )
            else:
                pacer.plain_step(seconds)
    return frames


def test_it_is_dense_at_first_even_when_frames_are_dear():
    assert simulate(lambda _: 0.01, 10.0, steps=1000) == [0, 1, 2, 4, 8, 16, 32, 64, 128, 998]


@pytest.mark.parametrize(("fits", "steps"), [(1, 20_000), (2000, 10)])
def test_frames_stay_within_the_budget_however_fit_is_called(fits, steps):
    late = [step for step in simulate(lambda _: 0.01, 0.03, fits, steps) if step > 128]
    assert 0.007 < len(late) * 0.03 / (20_000 * 0.01) < 0.012


def test_it_spends_more_of_the_budget_to_have_a_frame_every_two_seconds():
    late = [step for step in simulate(lambda _: 0.01, 0.02) if step > 128]
    assert max(b - a for a, b in pairwise(late)) * 0.01 < 2
    assert len(late) * 0.02 / (20_000 * 0.01) < 0.013


def gaps(frame_time, each_step=0.0, other_work=0.0, compiles=False):
    """The seconds between frames of steps of 10 ms, past the start."""
    pacer, clock, times = Pacer("auto", 0.02), 0.0, []
    for step in range(10_000):
        clock += 0.01
        pacer.spent_on_step(each_step)
        pacer.charge(other_work)
        if pacer.steps_until_frame(step, clock):
            pacer.plain_step(0.01)
            continue
        pacer.framed(step, clock, None if compiles else frame_time)
        if compiles:
            pacer.frame_compiled(frame_time)
        times += [clock] if step > 128 else []
    return [b - a for a, b in pairwise(times)]


def test_frames_that_the_budget_can_pay_for_come_every_three_seconds():
    assert max(gaps(0.05, each_step=1e-4, other_work=1e-4)) < 3
    assert min(gaps(0.12)) > 10


def test_a_frame_that_is_a_little_dearer_comes_only_a_little_later():
    costs = [0.036, 0.04, 0.044, 0.05, 0.06, 0.07]
    waits = [max(gaps(cost, each_step=2e-4)) for cost in costs]
    assert all(later < 1.5 * sooner for sooner, later in pairwise(waits))
    assert all(cost / wait <= 0.02 for cost, wait in zip(costs, waits, strict=True))


def test_frames_make_way_for_the_work_on_every_step():
    assert min(gaps(0.2, each_step=5e-5)) == pytest.approx(min(gaps(0.2)) / 0.75, rel=0.02)
    assert max(gaps(0.2, each_step=1e-3)) < 2.1 * max(gaps(0.2))


def test_batches_of_ever_new_lengths_do_not_escape_the_budget():
    assert 0.1 / min(gaps(0.1, compiles=True)) < 0.01


def test_it_follows_a_change_of_speed():
    frames = simulate(lambda step: 0.1 if step < 10_000 else 0.01, 0.02)
    slow, fast = (sum(start <= f < start + 8000 for f in frames) for start in (1000, 11_000))
    assert slow == pytest.approx(10 * fast, rel=0.15)


def test_work_that_no_frame_causes_cannot_put_frames_off_for_ever():
    pacer, frames = Pacer("auto", 0.02), []
    pacer.last_step = 2999
    for step in range(3000):  # each a whole epoch, whose ending costs a fifth of its time
        if pacer.steps_until_frame(step, step * 0.005) == 0:
            frames.append(step)
            pacer.framed(step, step * 0.005, 0.003)
        pacer.plain_step(0.004)
        pacer.charge(0.001)
    assert max(b - a for a, b in pairwise(frames)) * 0.005 < 1 and frames[-1] == 2998


def test_compiling_is_free_a_few_times_and_then_paced():
    pacer = Pacer("auto", 0.02)
    allowed = []
    for clock in range(1000):
        if pacer.may_compile(clock):
            allowed.append(clock)
            pacer.compiled(clock, 5.0)
    assert allowed == [0, 1, 2, 3, 253, 503, 753]


@pytest.mark.parametrize("every", ["auto", "epoch", 2, 8, 10])
@pytest.mark.parametrize("accumulation", [2, 3, 4, 16])
def test_frames_fall_on_steps_that_apply_an_update(every, accumulation):
    pacer, frames = Pacer(every, 0.02), []
    pacer.begin_fit(0, accumulation)
    pacer.last_step = 499
    for step in range(500):
        if step % 48 == 0:
            pacer.begin_epoch()
        if pacer.steps_until_frame(step, step * 0.01) == 0:
            frames.append(step)
            pacer.framed(step, step * 0.01, 0.002)
        pacer.plain_step(0.01)
        if (step + 1) % accumulation == 0:
            pacer.cadence.applied(step)
    assert frames[0] == 0 and frames[-1] > 470 and len(frames) >= 10
    assert all((step + 1) % accumulation == 0 for step in frames[1:])


def test_updates_that_are_heard_of_late_keep_a_trainers_cadence():
    cadence = Cadence()
    for step in range(12):
        cadence.expect(step + 3)
        cadence.applied(step)
        assert cadence.period == 1 and cadence.next_from(step + 4) == step + 4
