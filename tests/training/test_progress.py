import io
import re

import pytest

from trainwatch_widgets.training import Progress


def drive(progress, epochs, start=0, stop=None):
    progress.set_params({"epochs": epochs})
    progress.on_train_begin()
    for epoch in range(start, stop or epochs):
        progress.on_epoch_begin(epoch)
        progress.on_epoch_end(epoch, {"loss": 1 / (epoch + 1), "per_class": [1, 2]})
    progress.on_train_end()


@pytest.mark.parametrize(
    ("options", "span", "expected"),
    [
        ({}, (5000,), list(range(500, 5001, 500))),
        ({}, (3,), [1, 2, 3]),
        ({"lines": 3}, (19,), [7, 13, 19]),
        ({"lines": 2}, (100, 90), [95, 100]),
        ({"lines": 4}, (100, 0, 31), [25, 31]),
        ({"every": 4}, (10,), [4, 8, 10]),
        ({}, (None, 0, 9), [1, 2, 4, 8, 9]),
    ],
)
def test_which_epochs_get_a_line(options, span, expected, capsys):
    progress = Progress(**options)
    for _ in range(2):
        drive(progress, *span)
        lines = capsys.readouterr().out.splitlines()
        assert [int(re.match(r"Epoch +(\d+)", line)[1]) for line in lines] == expected


def test_time_is_the_mean_since_the_last_line(monkeypatch, capsys):
    clock = iter([0.0, 0.5, 20.5])
    monkeypatch.setattr(
        "trainwatch_widgets.training.progress.time",
        type("Clock", (), {"perf_counter": clock.__next__}),
    )
    drive(Progress(lines=2), 20)
    assert capsys.readouterr().out.splitlines() == [
        "Epoch 10/20   50.0 ms/epoch  loss 0.1",
        "Epoch 20/20     2.0 s/epoch  loss 0.05",
    ]


def test_one_bar_with_a_template(model, data):
    file = io.StringIO()
    progress = Progress("bar", template="L={loss:.3f} {absent:.1f}", file=file)
    history = model.fit(*data, epochs=7, initial_epoch=2, verbose=0, callbacks=[progress])
    assert file.getvalue().count("\n") == 1
    last = file.getvalue().split("\r")[-1]
    assert "7/7" in last
    assert f"L={history.history['loss'][-1]:.3f} nan" in last


def test_only_the_chief_prints(monkeypatch, capsys):
    config = '{"cluster": {"worker": ["a:1", "b:1"]}, "task": {"type": "worker", "index": 1}}'
    monkeypatch.setenv("TF_CONFIG", config)
    drive(Progress(), 3)
    drive(Progress("bar"), 3)
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"style": "bars"}, "Did you mean 'bar'"),
        ({"lines": 0}, "1 or more"),
        ({"every": 1.5}, "whole number"),
        ({"lines": 2, "every": 2}, "not both"),
        ({"style": "bar", "every": 2}, "takes neither"),
        ({"template": "{loss"}, "format string"),
        ({"template": "{}"}, "no name"),
        ({"template": "{loss:d}"}, "format string"),
    ],
)
def test_refuses(options, message):
    with pytest.raises(ValueError, match=message):
        Progress(**options)
