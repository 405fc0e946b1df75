"""Runs the rules while a model trains."""

import logging
import math
from collections.abc import Iterable, Mapping
from dataclasses import asdict, replace
from time import perf_counter
from typing import Literal

from ..data.structure import Nest
from ..diagnose import text
from ..diagnose.checks import checks_of
from ..diagnose.heads import LogitGrowth
from ..diagnose.history import History
from ..diagnose.kinds import BUILT_IN
from ..diagnose.rules import KINDS, Judge, Rules, ranked
from ..diagnose.verdict import verdict_of
from ..evidence.audit.observer import Audit
from ..evidence.examination import Examination
from ..evidence.facts import FactWriter
from ..evidence.notes import Evidence
from ..evidence.predictions import Predictions
from ..evidence.worst_batches import WorstBatches
from ..record import budget
from ..record.context import ObserverContext
from ..record.observer import Observer, Training
from ..run.errors import contain, contain_errors
from ..run.facts import Goal
from ..run.finding import Finding

_DENSE_UNTIL = 256  # up to here the rules run whenever the step has doubled, whatever they cost
_MOST_FRAMES = 48  # read during training; the last pass reads all
_MOST_FINDINGS = 100
_ONCE_A_RUN = {rule.kind for rule in BUILT_IN if not rule.is_per_layer}
_LEVELS = {"info": logging.INFO, "warning": logging.WARNING, "error": logging.ERROR}

_log = logging.getLogger("trainwatch_widgets")


class Diagnosis(Observer):
    """Keeps a Run's findings up to date, logs new ones, and stops training on chosen kinds."""

    title = "Diagnosis"

    def __init__(
        self,
        rules: Rules | Literal[False] | None,
        stop_on: str | Iterable[str],
        goal: Goal | None,
        audit: bool,
        context: ObserverContext,
    ) -> None:
        if not (rules is None or rules is False or isinstance(rules, Rules)):
            raise TypeError(
                "`rules` takes None for the default rules, False for no diagnosis, or "
                f"tw.diagnose.Rules(silence=..., thresholds=..., add=...), but got {rules!r}."
            )
        is_on, self._rules = rules is not False, rules or Rules()
        self._stop_on = self._rules._choose("stop_on", stop_on)
        if never := sorted(self._stop_on & self._rules._silenced if is_on else self._stop_on):
            raise ValueError(
                f"`stop_on` has {never}, which `rules` turns off, so training would never stop. "
                "Remove it from one of the two."
            )
        self._context, self._run, self._store = context, context.run, context.store
        context.may_stop = bool(self._stop_on)
        self._goal, self._judge = goal, Judge(self._rules, self._on_failed_rule)
        self._store.update_info(diagnosed=is_on)
        self._evidence = Evidence(context, self._on_origin)
        self.predictions = predictions = Predictions(context)
        self.worst_batches = WorstBatches(context, self._evidence, predictions)
        # Evidence comes last, since at the end it lets go of the batches that the others read.
        gatherers = [
            Audit(context, audit, self._on_failed_check),
            predictions,
            self.worst_batches,
            Examination(context, self._evidence, predictions),
        ]
        self.observers: list[Observer] = [*gatherers, self._evidence, self] if is_on else []
        self._told: set[tuple[str, ...]] = set()
        self._stopped_for: set[tuple[str, ...]] = set()
        self._next_step, self._allowance = 0, context.allowance(budget.RULES)
        self._has_news = False
        self._logits = LogitGrowth()

    def stop_also_on(self, kinds: Iterable[str]) -> None:
        self._stop_on |= frozenset(kinds)
        self._context.may_stop = bool(self._stop_on)

    @property
    def bad_batch(self) -> Nest:
        return self._evidence.bad_batch

    @property
    def _step(self) -> int:
        return max(self._context.step - 1, 0)

    def _on_origin(self, is_known: bool) -> None:
        self._has_news = True
        self._allowance.hurry()
        if is_known or self._stop_on:  # else the next frame may show the place
            self._evaluate(_MOST_FRAMES)

    def _on_failed_check(self) -> None:
        self._has_news = True
        self._allowance.hurry()
        if self._stop_on:
            self._evaluate(_MOST_FRAMES)

    def on_begin(self, training: Training) -> None:
        FactWriter(self._store).note(goal=self._goal)

    def on_frame(self, step: int) -> None:
        self._has_news = True
        is_urgent = self._logits.is_news(self._store.tables["frames"].rows[-1].arrays)
        if self._next_step <= _DENSE_UNTIL and step >= self._next_step:
            self._next_step, is_urgent = max(2 * step, 16), True
        if is_urgent:
            self._evaluate(_MOST_FRAMES)

    def on_epoch_end(self, epoch: int, logs: Mapping[str, float]) -> None:
        self._has_news = True
        is_nan = not math.isfinite(logs.get("val_loss", 0))
        if "val_loss" in logs and (self._stop_on - {"non_finite"} or (self._stop_on and is_nan)):
            self._evaluate(_MOST_FRAMES)

    def on_publish(self) -> None:
        if self._has_news and self._allowance.is_due:
            self._evaluate(_MOST_FRAMES)

    def on_end(self) -> None:
        self._evaluate(None)

    def _evaluate(self, most_frames: int | None) -> None:
        start = perf_counter()
        self._context.flush(wait=False)
        history = History(self._run, most_frames)
        findings = ranked(self._carry_over(self._judge.findings(history)))[:_MOST_FINDINGS]
        if (document := [asdict(one) for one in findings]) != self._store.documents["findings"]:
            self._store.put("findings", document)
        for finding in findings:
            self._act(finding)
        with contain_errors("The verdict is not up to date", self._store.warn):
            checks = checks_of(history, findings, self._rules)
            if (listed := [*map(asdict, checks)]) != self._store.documents.get("checks", []):
                self._store.put("checks", listed)
            verdict = asdict(verdict_of(history, findings, checks))
            if verdict != self._store.documents.get("verdict"):
                self._store.put("verdict", verdict)
        self._allowance.spent(perf_counter() - start)
        self._has_news = False

    def _on_failed_rule(self, name: str, error: Exception) -> None:
        contain(error, f"The rule {name} failed and is off", self._store.warn)

    def _carry_over(self, found: list[Finding]) -> list[Finding]:
        """Keep each finding's first step, and mark as cleared one that is no longer found."""
        earlier = {_key(finding): finding for finding in self._run.findings}
        findings = []
        for finding in found:
            old = earlier.pop(_key(finding), finding)
            keep = old.step < finding.step and finding.kind != "non_finite"
            findings.append(replace(finding, step=old.step) if keep else finding)
        # One that is now listed under its cause, or under another layer, is still there.
        covered = {kind for finding in found for kind in _kinds(finding)}
        # Neither a NaN, which hides what went before it, nor a rule that is off has cured anything.
        is_nan = any(f.kind == "non_finite" and f.cleared is None for f in found)
        for old in earlier.values():
            is_hidden = (is_nan and old.kind in KINDS) or old.kind in self._judge.turned_off
            if old.kind not in covered or old.kind not in KINDS:
                stays = old.cleared is not None or is_hidden
                findings.append(old if stays else replace(old, cleared=self._step))
        return findings

    def _act(self, finding: Finding) -> None:
        key = (*_key(finding), finding.severity)
        if key not in self._told:
            self._told.add(key)
            _log.log(_LEVELS[finding.severity], "%s", text.line(finding), extra={"run": self._run})
        chosen = sorted(self._stop_on.intersection(_kinds(finding)))
        # Once each, so that a later `fit` can go on with the repair.
        if (
            chosen
            and finding.is_alarm
            and key not in self._stopped_for
            and self._run.info["status"] == "training"
        ):
            self._stopped_for.add(key)
            self._store.mark("stop", f"Stopped on a finding: {finding.title}", self._step)
            _log.warning("Training stops after step %d: stop_on has %r.", self._step, chosen[0])
            self._store.will_stop(f"on {chosen[0]}")
            self._context.stop()


def _key(finding: Finding) -> tuple[str, ...]:
    """What identifies a finding across successive runs of the rules."""
    return (finding.kind, *([] if finding.kind in _ONCE_A_RUN else finding.layers[:1]))


def _kinds(finding: Finding) -> list[str]:
    return [finding.kind, *finding.effect_kinds]
