import numpy as np
import pytest

from tests.monitors.small import begun, digits, identity, measured, mlp
from trainwatch_widgets.monitors import Probe, Reconstruction


def psnr(true, made, span):
    errors = ((true.astype(float) - made) ** 2).reshape(len(true), -1).mean(1)
    return 10 * np.log10(span**2 / errors)


def noisy(true, size=0.3):
    return (true + np.random.default_rng(0).normal(0, size, true.shape)).astype("float32")


def test_the_psnr_is_a_mean_over_samples_and_the_examples_are_the_probes():
    x, model = digits()[0][:101], mlp(64, "sigmoid")
    run = measured(model, Probe(x, batch_size=32), Reconstruction(5, shape=(8, 8)))
    record, made = run.record("reconstruction"), np.asarray(model(x))
    shown = record.about["examples"]
    assert record["psnr"][0] == pytest.approx(psnr(x, made, 1).mean(), rel=1e-5)
    np.testing.assert_allclose(record["example_psnr"][0], psnr(x, made, 1)[shown], rtol=1e-5)
    np.testing.assert_array_equal(record["originals"][0], x[shown].reshape(5, 8, 8, 1))
    np.testing.assert_allclose(record["reconstructions"][0].reshape(5, 64), made[shown], atol=1e-6)
    assert "errors" not in record.arrays


def test_the_inverse_comes_first_and_may_write_to_its_argument():
    true = np.random.default_rng(1).normal(size=(20, 30)).astype("float32")
    made, before = noisy(true), true.copy()

    def inverse(batch):
        batch *= 40
        return batch + 100

    monitor = Reconstruction(inverse=inverse, data_range=255)
    record = measured(identity(30), (made, true), monitor).record("reconstruction")
    assert record["psnr"][0] == pytest.approx(psnr(true * 40, made * 40, 255).mean(), rel=1e-5)
    assert record.about["form"] == "signal"
    np.testing.assert_array_equal(true, before)


@pytest.mark.parametrize(("off", "on"), [(0, 1), (-1, 1)])
def test_binary_images_have_an_error_for_each_threshold(off, on):
    true = np.where(digits()[0][:70] > 0.5, on, off).reshape(-1, 8, 8).astype("float32")
    made = noisy(true, 0.6).round(1)
    probe = Probe((made, true), batch_size=16)
    record = measured(identity(8, 8), probe, Reconstruction()).record("reconstruction")
    thresholds = record["thresholds"][0]
    wrong = np.array([((made.astype(float) > t) != (true == on)).sum() / 70 for t in thresholds])
    np.testing.assert_allclose(record["errors"][0], wrong)
    assert record["best_error"][0] == pytest.approx(wrong.min())
    assert wrong[thresholds == record["best_threshold"][0]] == wrong.min()


def test_large_images_are_kept_small_but_measured_whole():
    true = np.random.default_rng(2).random((3, 150, 200, 3)).astype("float32")
    made = noisy(true)
    record = measured(identity(150, 200, 3), (made, true), Reconstruction()).record(
        "reconstruction"
    )
    assert record["originals"].shape == (1, 3, 38, 50, 3)
    assert record["originals"][0, 0, 0, 0, 0] == pytest.approx(true[0, :4, :4, 0].mean())
    assert record["psnr"][0] == pytest.approx(psnr(true, made, np.ptp(true)).mean(), rel=1e-5)


def test_a_classifier_and_a_wrong_shape_are_refused_before_training():
    x, y = digits()
    for labels in (y, np.eye(10)[y]):
        with pytest.raises(ValueError, match="Reconstruction cannot run"):
            begun(mlp(), (x, labels), Reconstruction())
    with pytest.raises(ValueError, match="does not hold a sample's 64 values"):
        begun(identity(64), x, Reconstruction(shape=(7, 7)))
