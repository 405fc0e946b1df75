import keras
import numpy as np
import pytest
from scipy.spatial.distance import pdist

from tests.monitors.small import L, begun, digits, identity, measured, mlp, output_of
from trainwatch_widgets.monitors import Embedding, Probe


def assert_figures(record, vectors, y, values):
    means = np.array([vectors[y == c].mean(0) for c in np.unique(y)])
    stds = np.array([vectors[y == c].std(0) for c in np.unique(y)])
    size = abs(means).sum(1).mean()
    inter, intra = pdist(means, "cityblock").mean() / size, stds.sum(1).mean() / size
    expected = {"means": means, "inter": inter, "intra": intra, "separation": inter / intra}
    expected |= {"l1": abs(values).mean(0), "sparsity": abs(values).mean()}
    for name, value in expected.items():
        np.testing.assert_allclose(record[name][0], value, rtol=1e-4, atol=1e-7, err_msg=name)


def test_a_dense_layer_matches_numpy():
    x, y = (part[:333] for part in digits())
    model = mlp()
    record = measured(model, Probe((x, y), batch_size=100), Embedding()).record("embedding")
    values = output_of(model, "hidden", x)
    assert record.about["layer"] == "hidden"
    assert_figures(record, values, y, values)
    assert record["zeros"][0] == (values == 0).sum()


def test_a_convolution_has_a_neuron_for_each_channel():
    x, y = digits()[0][:120].reshape(-1, 8, 8, 1), digits()[1][:120]
    model = keras.Sequential([L.Input((8, 8, 1)), L.Conv2D(5, 3, activation="tanh", name="conv")])
    record = measured(model, (x, np.eye(10)[y]), Embedding("conv")).record("embedding/conv")
    values = output_of(model, "conv", x)
    assert_figures(record, values.mean((1, 2)), y, values.reshape(-1, 5))


def test_padding_is_left_out():
    rng = np.random.default_rng(0)
    tokens, y = rng.integers(1, 9, (40, 6)), np.arange(40) % 3
    tokens[::2, 3:] = 0
    model = keras.Sequential([L.Input((6,)), L.Embedding(9, 4, mask_zero=True, name="table")])
    record = measured(model, (tokens, y), Embedding("table")).record("embedding/table")
    table = model.get_weights()[0].astype(float)
    vectors = np.array([table[row[row > 0]].mean(0) for row in tokens])
    assert_figures(record, vectors, y, table[tokens[tokens > 0]])


@pytest.mark.parametrize("scale", [1e-30, 1, 1e30])
def test_the_histogram_is_exact_though_later_batches_reach_further(scale):
    rng = np.random.default_rng(2)
    x = (rng.normal(size=(90, 4)) * np.geomspace(0.01, 50, 90)[:, None] * scale).astype("float32")
    probe = Probe((x, np.arange(90) % 2), batch_size=7)
    record = measured(identity(4), probe, Embedding("same")).record("embedding/same")
    counts, edges = record["counts"][0], record["edges"][0]
    np.testing.assert_array_equal(counts, np.histogram(x.astype(float), edges)[0])
    assert counts.sum() == x.size
    assert np.ptp(edges) < 1.2 * np.ptp(x)


def test_a_nan_sample_is_counted_and_spoils_nothing():
    x, y = np.random.default_rng(3).random((20, 3)).astype("float32"), np.arange(20) % 2
    spoiled = np.vstack([x, [[1, np.nan, 1]]])
    record = measured(identity(3), (spoiled, [*y, 0]), Embedding("same")).record("embedding/same")
    assert record["non_finite"][0] == 1
    assert_figures(record, x.astype(float), y, x.astype(float))


def test_an_autoencoder_shows_its_narrowest_layer_and_needs_no_labels():
    layers = [L.Dense(size, "relu", name=f"d{i}") for i, size in enumerate([9, 3, 9, 64])]
    model, x = keras.Sequential([L.Input((64,)), *layers]), digits()[0][:50]
    run = measured(model, x, Embedding(), Embedding("d0"))
    record = run.record("embedding")
    assert record.about["layer"] == "d1"
    assert record["sparsity"][0] == pytest.approx(output_of(model, "d1", x).mean(), rel=1e-5)
    assert np.isnan(record["separation"][0])
    assert "no class labels" in run.notices[0]


def test_an_unknown_layer_is_refused_before_training():
    with pytest.raises(ValueError, match="Did you mean 'hidden'"):
        begun(mlp(), digits(), Embedding("hiden"))
