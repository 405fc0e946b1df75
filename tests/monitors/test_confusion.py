import keras
import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import accuracy_score, confusion_matrix

import trainwatch_widgets as tw
from tests.monitors.small import L, begun, digits, identity, measured, mlp
from trainwatch_widgets.monitors import Confusion, Probe

WORDS = np.array(["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"])


@pytest.fixture(scope="module")
def scored():
    rng = np.random.default_rng(0)
    y = rng.integers(0, 10, 203)
    return (rng.random((203, 10)) + 0.4 * np.eye(10)[y]).astype("float32"), y


@pytest.mark.parametrize(
    "form",
    [
        lambda y: y,
        lambda y: y[:, None].astype("float32"),
        lambda y: y.tolist(),
        lambda y: np.eye(10)[y],
        lambda y: np.eye(10)[y] * 0.9 + 0.01,
        lambda y: WORDS[y],
        lambda y: pd.Series(WORDS[y]),
        lambda y: WORDS[y].astype("S"),
    ],
    ids=["sparse", "column", "list", "one-hot", "smoothed", "strings", "series", "bytes"],
)
def test_every_form_of_label_matches_scikit_learn(scored, form):
    scores, y = scored
    probe = Probe((scores, form(y)), batch_size=50)
    record = measured(identity(10), probe, Confusion(WORDS)).record("confusion")
    np.testing.assert_array_equal(record["matrix"][0], confusion_matrix(y, scores.argmax(1)))
    assert record["accuracy"][0] == pytest.approx(accuracy_score(y, scores.argmax(1)))
    assert record.about["classes"] == WORDS.tolist()


def test_strings_without_names_are_sorted(scored):
    scores, y = scored
    record = measured(identity(10), (scores, np.sort(WORDS)[y]), Confusion()).record("confusion")
    np.testing.assert_array_equal(record["matrix"][0], confusion_matrix(y, scores.argmax(1)))


@pytest.mark.parametrize(
    ("activation", "loss", "cut"),
    [
        ("sigmoid", "binary_crossentropy", 0.5),
        (None, keras.losses.BinaryCrossentropy(from_logits=True), 0),
        ("sigmoid", None, 0.5),
        (None, None, 0),
    ],
)
def test_one_output_is_cut_where_its_scale_says(activation, loss, cut):
    x, y = digits()[0][:200] - 0.3, digits()[1][:200] > 4
    model = mlp(1, activation)
    model.layers[1].bias.assign([-np.median(model.layers[0](x) @ model.layers[1].kernel)])
    if loss:
        model.compile("sgd", loss)
    expected = confusion_matrix(y, np.asarray(model(x))[:, 0] > cut)
    assert expected.all()
    run = measured(model, (x, y), Confusion(), Confusion(threshold=1e9, name="never"))
    np.testing.assert_array_equal(run.record("confusion")["matrix"][0], expected)
    assert not run.record("never")["matrix"][0, :, 1].any()


def test_padding_ignored_labels_and_zero_weights_are_left_out():
    rng = np.random.default_rng(1)
    tokens, tags = rng.integers(0, 6, (30, 5)), rng.integers(-1, 3, (30, 5))
    weights = rng.integers(0, 3, 30)
    model = keras.Sequential([L.Input((5,)), L.Embedding(6, 4, mask_zero=True), L.Dense(3)])
    kept = (tokens != 0) & (tags >= 0) & (weights[:, None] > 0)
    expected = confusion_matrix(tags[kept], np.argmax(model(tokens), -1)[kept], labels=range(3))
    record = measured(model, (tokens, tags, weights), Confusion()).record("confusion")
    np.testing.assert_array_equal(record["matrix"][0], expected)


def test_a_nan_prediction_is_wrong_and_in_no_cell():
    scores = np.array([[1, 0], [np.nan, 0], [0, 1], [1, 0]], "float32")
    record = measured(identity(2), (scores, [0, 0, 1, 1]), Confusion()).record("confusion")
    assert record["matrix"][0].tolist() == [[1, 0], [1, 1]]
    assert (record["accuracy"][0], record["non_finite"][0]) == (0.5, 1)


def test_one_of_several_outputs(scored):
    scores, y = scored
    inputs = L.Input((10,))
    model = keras.Model(inputs, {"size": L.Dense(1)(inputs), "kind": L.Identity()(inputs)})
    probe = (scores, {"kind": y, "size": scores[:, 0]})
    record = measured(model, probe, Confusion(output="kind")).record("confusion")
    assert record["accuracy"][0] == pytest.approx(accuracy_score(y, scores.argmax(1)))
    with pytest.raises(ValueError, match="Did you mean 'kind'"):
        begun(model, probe, Confusion(output="kinds"))


def test_a_thousand_classes_keep_their_mistakes_and_no_matrix():
    y = np.arange(1000)
    guess = np.where(y < 990, y, 3)
    record = measured(identity(1000), (np.eye(1000)[guess], y), Confusion()).record("confusion")
    assert "matrix" not in record.arrays
    assert record["mistakes"][0].tolist() == [[true, 3, 1] for true in range(990, 1000)]
    assert record["accuracy"][0] == 0.99


@pytest.mark.parametrize(
    ("labels", "names", "words"),
    [
        (lambda y: y + 1, None, "whole numbers from 0 to 9"),
        (lambda y: y / 7, None, "whole numbers from 0 to 9"),
        (lambda y: np.ones((len(y), 10)), None, "do not sum to 1"),
        (lambda y: np.ones((len(y), 3)), None, "do not fit"),
        (lambda y: WORDS[y % 4], None, "Pass class_names"),
        (lambda y: y, ["a", "b"], "2 names, for 10 classes"),
    ],
)
def test_labels_that_do_not_fit_are_refused_before_training(scored, labels, names, words):
    scores, y = scored
    with pytest.raises(ValueError, match=f"Confusion cannot run.*{words}"):
        begun(identity(10), (scores, labels(y)), Confusion(names))


def test_a_missing_probe_or_labels_are_refused_at_once():
    with pytest.raises(ValueError, match="needs held-out data"):
        tw.Watch(monitors=[Confusion()])
    with pytest.raises(ValueError, match="has no labels"):
        tw.Watch(probe=np.zeros((4, 2)), monitors=[Confusion()])
