"""A file from the first release. Neither it nor these values may ever be made anew.

It holds 12 steps of a tiny CNN on 64 of scikit-learn's digits (E. Alpaydin and C. Kaynak, UCI),
with a loss that wrongly expects probabilities, so that there is a finding.
"""

import re
import shutil

import numpy as np
import pytest

import trainwatch_widgets as tw
from tests.files.made import VERSION_1, contents
from trainwatch_widgets.run.file import database


def close(values):
    return pytest.approx(values, rel=1e-6)


def test_it_gives_the_values_that_were_recorded():
    run = tw.load(VERSION_1)
    assert (run.name, run.info["status"], run.info["step"]) == ("version 1 é", "finished", 11)
    assert (run.steps.tolist(), run.layers) == ([0, 2, 4, 6, 8, 10], ["conv", "flat", "logits"])
    assert run.series("weight", "conv/kernel", "rms")[:2] == close([0.2167389, 0.2239143])
    assert run.series("weight", "conv/kernel", "min")[0] == close(-0.32120827)
    assert run.series("weight", "conv/kernel", "distance")[:2] == close([0, 0.563214])
    assert run.series("gradient", "logits", "norm")[:2] == close([2.609856, 6.8100572])
    assert run.contributions("share")[0] == close([0.319848, 0.680152])
    assert run.metric("loss").values[:3] == close([9.3908606, 10.1289692, 8.0862732])
    assert run.metric("val_accuracy").values.tolist() == [0.1875, 0.09375, 0.09375]

    histogram = run.histogram("weight", "conv/kernel")
    counts, edges = histogram.counts[0], histogram.edges
    lowest = np.flatnonzero(counts)[0]
    assert edges[lowest : lowest + 2] == close([-0.3535534, -0.2973018])
    assert (counts.sum(), counts[edges[1:] > 0].sum()) == (27, 15)

    assert run.activity("conv").channels[0] == close([0.3958333, 0.7708333, 0.8055556])
    assert run.activity("conv").spatial[0, 0] == close([0.8333333, 0.6875, 0.5208333])
    assert run.activity("conv", "probe").samples.tolist() == [32, 32, 32]
    assert run.record("note")["text"].tolist() == ["kept for ever"]
    assert run.record("score")["value"].tolist() == [0.25]
    assert [(f.kind, f.layers, f.step) for f in run.findings] == [("loss_mismatch", ["logits"], 0)]


def test_it_can_be_diagnosed_and_saved_again(tmp_path):
    run = tw.load(VERSION_1)
    assert "loss_mismatch" in [finding.kind for finding in tw.diagnose.check(run)]
    assert contents(tw.load(run.save(tmp_path / "again"))) == contents(run)


def test_the_manual_describes_the_file(tmp_path, monkeypatch, pytestconfig):
    manual = (pytestconfig.rootpath / "docs/run-file.md").read_text("utf-8")
    code = dict(re.findall(r"```(\w+)\n(.*?)```", manual, re.DOTALL))
    assert code["sql"].splitlines() == database.STATEMENTS
    shutil.copy(VERSION_1, tmp_path / "run.trainwatch")
    monkeypatch.chdir(tmp_path)
    exec(code["python"], names := {})
    assert names["losses"] == tw.load(VERSION_1).metric("loss").values.tolist()
