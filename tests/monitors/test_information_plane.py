"""Sixteen equally likely, well separated inputs carry 4 bits, of which each layer keeps a few."""

import keras
import numpy as np
import pytest

from tests.monitors.small import L, begun, digits, measured, mlp, output_of
from trainwatch_widgets.monitors import InformationPlane

SYMBOLS = np.arange(1600) % 16
BITS = ((SYMBOLS[:, None] >> np.arange(4)) & 1).astype("float32")


def keeping(**columns):
    inputs = L.Input((4,))
    outputs = [L.Lambda(lambda x, keep=k: x * keep, name=n)(inputs) for n, k in columns.items()]
    return keras.Model(inputs, outputs), list(columns)


def test_known_information_comes_out_exactly():
    model, layers = keeping(
        all=[1, 1, 1, 1], label=[1, 1, 0, 0], half=[1, 0, 1, 1], other=[0, 0, 1, 1], none=[0] * 4
    )
    record = measured(model, (BITS, SYMBOLS % 4), InformationPlane(layers))
    record = record.record("information_plane")
    np.testing.assert_allclose(record["input"], [[4, 2, 3, 2, 0]], atol=1e-9)
    np.testing.assert_allclose(record["label"], [[2, 2, 1, 0, 0]], atol=1e-9)


def test_a_noisy_channel_is_near_its_known_capacity():
    rng = np.random.default_rng(0)
    x = BITS + rng.normal(0, 0.05, BITS.shape).astype("float32")
    flipped = (BITS[:, 0] > 0) ^ (rng.random(1600) < 0.11)  # 1 - H(0.11) is 0.50 bits
    model, layers = keeping(all=[1, 1, 1, 1])
    record = measured(model, (x, flipped), InformationPlane(layers)).record("information_plane")
    assert record["label"][0, 0] == pytest.approx(0.5, abs=0.05)
    assert 4 <= record["input"][0, 0] <= np.log2(20)


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_the_size_of_the_outputs_does_not_matter(scale):
    model, layers = keeping(scaled=[scale, scale, 0, 0])
    run = measured(model, (BITS, SYMBOLS % 4), InformationPlane(layers))
    assert run.record("information_plane")["label"][0, 0] == pytest.approx(2)


def test_another_estimator_gets_matching_rows():
    x, y = (part[:300] for part in digits())
    model, calls = mlp(), []

    def estimator(x, t, y):
        calls.append((x, t, y))
        return 1.5, 0.25

    monitor = InformationPlane("hidden", estimator=estimator, max_samples=70)
    record = measured(model, (x, y), monitor).record("information_plane")
    given_x, given_t, given_y = calls[0]
    assert (record["input"][0, 0], record["label"][0, 0], len(given_x)) == (1.5, 0.25, 70)
    np.testing.assert_allclose(given_t, output_of(model, "hidden", given_x), atol=1e-5)
    assert given_y.tolist() == [y[(x == row).all(1)][0] for row in given_x]


def test_too_few_samples_are_refused_before_training():
    with pytest.raises(ValueError, match="too few for 20 clusters"):
        begun(mlp(), tuple(part[:30] for part in digits()), InformationPlane())
