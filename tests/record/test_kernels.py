"""The host's compiled loops against NumPy in float64, on seeded random shapes and values."""

import numpy as np
import pytest

from trainwatch_widgets.protocols.layout import AttentionCall
from trainwatch_widgets.reduce import activity, attention, vector
from trainwatch_widgets.reduce.cpu import threads
from trainwatch_widgets.reduce.cpu.squares import sum_of_squares
from trainwatch_widgets.reduce.numpy_tensors import NUMPY
from trainwatch_widgets.reduce.plan import Plan
from trainwatch_widgets.reduce.reads import SAMPLE, Difference, Read, stride
from trainwatch_widgets.run import bins, stats, units

SEEDS = range(40)


def awkward(rng, shape):
    """Values of any kind and type, which need not be contiguous."""
    x = rng.normal(size=shape)
    kinds = [x, x.clip(0), x - x.mean() if x.size else x, x * (rng.random(shape) < 0.02)]
    kinds += [x * 1e-41, np.tanh(3 * x), 1 + x * 1e-4, x * 0]
    x = kinds[rng.integers(len(kinds))].astype(rng.choice(["float32"] * 3 + ["float16"]))
    if x.size and rng.random() < 0.25:
        x.flat[rng.integers(x.size, size=2)] = rng.choice([np.nan, np.inf, -np.inf], 2)
    layouts = [x, x, np.asfortranarray(x), x.repeat(2, -1)[..., ::2]]
    return layouts[rng.integers(len(layouts))]


def assert_summary(found, row, values):
    every = values.astype(float).ravel()
    x = every[np.isfinite(every)]
    figures = found.stats[row]
    assert figures[[stats.COUNT, stats.NON_FINITE]].tolist() == [x.size, every.size - x.size]
    if not x.size:
        assert np.isnan(figures[: stats.NON_FINITE]).all()
        return
    size, norm = abs(x), np.linalg.norm(x)
    expected = [x.mean(), x.std(), x.min(), x.max(), norm / x.size**0.5, norm]
    expected += [size.mean(), size.std(), size.min(), size.max(), (x == 0).mean()]
    np.testing.assert_allclose(figures[: stats.NON_FINITE], expected, 1e-4, 1e-13 * size.max())
    active = np.count_nonzero(x)
    is_sampled = every.size > SAMPLE and active * SAMPLE >= 256 * every.size
    assert figures[stats.SAMPLED] == is_sampled
    taken = every[np.arange(SAMPLE) * stride(every.size) % every.size] if is_sampled else every
    taken = taken[np.isfinite(taken) & (taken != 0)]
    level = np.searchsorted(bins.EDGES[bins.SIDE + 1 : -1], abs(taken), "right")
    places = np.where(taken > 0, bins.SIDE + level, bins.SIDE - 1 - level)
    counts = np.bincount(places, minlength=bins.BINS) * active / max(taken.size, 1)
    np.testing.assert_allclose(bins.dense(found.hist_keys, found.hist_counts, [row]), counts, 1e-6)


@pytest.mark.parametrize("seed", SEEDS)
def test_statistics_and_histograms_of_many_tensors_and_their_differences(seed):
    rng = np.random.default_rng(seed)
    sizes = [rng.integers(most) for most in (2, 40, 40, 1100, 5000, 20_000)]
    arrays = dict(enumerate(awkward(rng, (size,)) for size in sizes for _ in range(2)))
    reads = [Read(i, i, update=Difference(i + 1, i + 1)) for i in range(0, len(arrays), 2)]
    plan = Plan(NUMPY, reads, len(arrays))
    for found in (plan.run(arrays), plan.run(arrays)):
        for i in range(0, len(arrays), 2):
            assert_summary(found, i, arrays[i])
            with np.errstate(invalid="ignore"):
                assert_summary(found, i + 1, np.float32(arrays[i + 1]) - np.float32(arrays[i]))


def test_the_spread_of_one_value_among_a_few_zeros():
    """Here the rounding errors of float32 sums all go one way, and then most digits cancel."""
    rng, plan = np.random.default_rng(0), Plan(NUMPY, [Read(0, 0)], 1)
    for zeros in np.linspace(0.02, 0.08, 400):
        x = np.float32((rng.random(16384) > zeros) * rng.uniform(1, 2))
        assert plan.run({0: x}).stats[0, stats.STD] == pytest.approx(x.std(dtype=float), 1e-4)


def test_threads_change_no_figure(monkeypatch):
    rng = np.random.default_rng(0)
    arrays = {i: rng.standard_normal((8, 50, 100 + i), np.float32).clip(0) for i in range(40)}
    plan = Plan(NUMPY, [Read(i, i, units=activity.UnitAxes()) for i in arrays], len(arrays))

    def frame():
        found = plan.run(arrays)
        return found.stats, found.hist_keys, found.hist_counts, activity.shares(found.units)

    shared = [frame() for _ in range(10)]
    monkeypatch.setattr(threads, "THREADS", 1)
    np.testing.assert_equal(shared, [frame()] * 10)


def assert_units(found, x, kept, bounds):
    """`x` has its channels last, and `kept` says which of its positions are no padding."""
    x, kept = x.astype(float), np.broadcast_to(kept[..., None], x.shape)
    bad, size = kept & ~np.isfinite(x), np.where(kept & np.isfinite(x), abs(x), 0)

    def means(axes):
        pair = (size > 0).sum(axes) / kept.sum(axes), size.sum(axes) / kept.sum(axes)
        return [np.where(bad.any(axes), units.NON_FINITE, one) for one in pair]

    with np.errstate(invalid="ignore"):
        channels, magnitudes = means(tuple(range(x.ndim - 1)))
        spatial, spatial_magnitudes = map(
            np.atleast_2d, means((0, *range(min(3, x.ndim - 1), x.ndim)))
        )
    np.testing.assert_allclose(
        [found.channels, found.magnitudes], [channels, magnitudes], 1e-5, 2e-45
    )
    if x.ndim > 2:
        maps = [found.spatial, found.spatial_magnitudes]
        np.testing.assert_allclose(maps, [spatial, spatial_magnitudes], 1e-5, 2e-45)
    expected, sound = [len(x), kept[..., 0].sum(), *[np.nan] * 5], np.isfinite(channels)
    if sound.any():
        faint = magnitudes[sound] < 0.025 * magnitudes[sound].mean()
        expected[units.ACTIVATION_RATE] = channels[sound].mean()
        expected[units.DEAD_RATE] = (channels[sound] == 0).mean()
        expected[units.DORMANT] = (faint | (magnitudes[sound] == 0)).mean()
        if x.ndim > 2 and np.isfinite(spatial).any():
            expected[units.SPATIAL_DEAD_RATE] = (spatial[np.isfinite(spatial)] == 0).mean()
        if bounds:
            low, high = np.float32([bounds[0] + 0.01, bounds[1] - 0.01])
            expected[units.SATURATED] = ((x <= low) | (x >= high))[kept].mean()
    np.testing.assert_allclose(found.rates, expected, 1e-6)


@pytest.mark.parametrize("seed", SEEDS)
def test_unit_activity_of_several_outputs(seed):
    rng = np.random.default_rng(seed)
    arrays, reads, outputs = {}, [], []
    for row in range(3):
        space = rng.integers(1, 12, rng.choice([0, 1, 1, 2, 2, 2, 3]))
        if rng.random() < 0.1:
            space = [1100]  # over which the channels' sums are carried
        x = awkward(rng, (rng.integers(1, 11), *space, rng.integers(1, 30)))
        mask = rng.random(x.shape[: rng.integers(1, x.ndim)]) < rng.choice([0.6, 1, 1])
        mask.flat[0] = True
        axes = activity.UnitAxes(rng.random() < 0.4, [None, (0.0, 1.0), (-1.0, 1.0)][row])
        arrays |= {row: np.moveaxis(x, -1, 1) if axes.channels_first else x, 3 + row: mask}
        reads.append(Read(row, row, row > 0, units=axes, mask=None if mask.all() else 3 + row))
        outputs.append((x, mask.reshape(mask.shape + (1,) * (x.ndim - 1 - mask.ndim)), axes.bounds))
    counts = Plan(NUMPY, reads, 3).run(arrays).units
    for row, output in enumerate(outputs):
        assert_units(units.unpack(activity.shares(counts))[row], *output)
    np.testing.assert_equal(activity.shares(dict(counts)), activity.shares(counts))


def test_the_blocks_at_the_edge_of_a_large_map_are_smaller():
    x = np.random.default_rng(0).standard_normal((2, 131, 259, 3), np.float32).clip(0)
    counts = Plan(NUMPY, [Read(0, 0, units=activity.UnitAxes())], 1).run({0: x}).units
    blocks = [[x[:, i : i + 2, j : j + 3] for j in range(0, 259, 3)] for i in range(0, 131, 2)]
    expected = [[block.mean(dtype=float) for block in line] for line in blocks]
    found = units.unpack(activity.shares(counts))[0]
    np.testing.assert_allclose(found.spatial_magnitudes, expected, 1e-5)


def plain_heads(q, k, scale, is_open, bias):
    """What `HeadFigures.vector` holds. A head with a logit that is not finite has NaN entropy."""
    k = k.astype(float).repeat(q.shape[1] // k.shape[1], 1)
    with np.errstate(invalid="ignore", divide="ignore"):
        products = scale * (q.astype(float)[:, :, :, None] * k[:, :, None]).sum(4)
        is_open = np.broadcast_to(is_open & ~(bias < -9000), products.shape)
        logits, keys = np.where(is_open, products + bias, -np.inf), is_open.sum(3)
        weights = np.exp(logits - logits.max(3, keepdims=True))
        weights /= weights.sum(3, keepdims=True)
        entropy = -np.where(weights == 0, 0, weights * np.log(weights)).sum(3)
        sums = [np.where(keys > 0, x, 0).sum((0, 2)) for x in (entropy, np.log(keys), 1)]
    return [*sums[:2], np.where(is_open, products, -np.inf).max((0, 2, 3)), sums[2]]


@pytest.mark.parametrize("seed", range(100))
def test_attention_of_any_shape_under_any_mask(seed):
    rng = np.random.default_rng(seed)
    samples, key_heads, sharing, queries, keys, depth = rng.integers(1, [4, 3, 3, 40, 40, 20])
    full, dtype = (samples, key_heads * sharing, queries, keys), rng.choice(["f2", "f4", "f8"])
    q = rng.normal(0, rng.choice([1e-41, 1, 1, 30]), (*full[:3], depth)).astype(dtype)
    k = rng.normal(size=(rng.choice([1, samples, samples]), key_heads, keys, depth)).astype(dtype)
    if rng.random() < 0.3:
        spoiled = q if rng.random() < 0.5 else k
        spoiled.flat[rng.integers(spoiled.size)] = rng.choice([np.nan, np.inf, -np.inf])

    def some(shape):
        return rng.random(np.where(rng.random(4) < 0.5, shape, 1)) < 0.8

    mask, shown, asked = some(full), some(full), some((*full[:3], 1))
    bias = np.float32(np.where(shown, rng.normal(size=shown.shape), rng.choice([-1e4, -np.inf])))
    heads_first, is_causal, *given = (rng.random(5) < 0.5).tolist()
    places = [place if is_given else None for place, is_given in enumerate(given, 2)]
    call = AttentionCall("a", full[1], 0, 1, 0.3, heads_first, is_causal, *places)
    operands = [x if heads_first else x.swapaxes(1, 2).copy() for x in (q, k)]
    found = attention.figures_of(NUMPY, call, dict(enumerate([*operands, mask, bias, asked])))

    is_open = np.tri(queries, keys, dtype=bool) | (not is_causal)
    is_open = is_open & (mask | (not given[0])) & (asked | (not given[2]))
    expected = np.array(plain_heads(q, k, 0.3, is_open, bias if given[1] else np.float32(0)))
    figures, is_sound = found.vector.reshape(4, -1), np.isfinite(expected[0])
    assert np.isfinite(figures[0]).tolist() == is_sound.tolist()
    np.testing.assert_allclose(figures[:, is_sound], expected[:, is_sound], 1e-4, 1e-5)
    np.testing.assert_array_equal(figures[3], expected[3])


def test_tensors_that_do_not_fit_each_other_are_refused_before_they_are_read():
    x = np.ones((2, 4, 3, 5), "float32")
    for keys in (x.repeat(2, 0), x[:, :3], x[..., :4]):
        with pytest.raises(ValueError, match="do not fit"):
            attention.figures_of(NUMPY, AttentionCall("a", 4, 0, 1, 1, True), {0: x, 1: keys})
    with pytest.raises(ValueError, match="changed its shape"):
        Plan(NUMPY, [Read(0, 0, update=Difference(1, 1))], 2).run({0: x, 1: x[:1]})
    with pytest.raises(ValueError, match="loss scale"):
        Plan(NUMPY, [Read(0, 0, scale=1)], 1).run({0: x, 1: x[:0]})


@pytest.mark.parametrize(
    ("name", "x", "tolerance"),
    [
        ("exp", np.linspace(-87, 87, 100_001, dtype="f4"), 2e-6),
        (
            "log",
            np.float32([*np.geomspace(1.2e-38, 3e38, 100_001), *np.linspace(1, 2, 1001)]),
            5e-7,
        ),
    ],
)
def test_the_elementary_functions(name, x, tolerance):
    def kernel(count, values, out):
        vector.loop(0, count, 1, lambda i: out.store(i, function(values.load(vector.F32, i))))

    function, found = getattr(vector, name), np.empty_like(x)
    vector.compile_function(kernel)(len(x), vector.address(x), vector.address(found))
    np.testing.assert_allclose(found, getattr(np, name)(x.astype(float)), tolerance)


def test_a_sum_of_squares_is_that_of_float64():
    rng = np.random.default_rng(0)
    for _ in range(30):
        sizes = rng.choice([0, 1, 31, 32, 33, 4095, 4097, 100_003], rng.integers(1, 5))
        arrays = [
            (rng.standard_normal(n) * 10.0 ** rng.integers(-9, 9)).astype("f4") for n in sizes
        ]
        spans = [number for x in arrays for number in (x.ctypes.data, x.size)]
        expected = sum((x.astype(np.float64) ** 2).sum() for x in arrays)
        assert sum_of_squares(spans) == pytest.approx(expected, rel=1e-6, abs=0)
    for odd in (np.nan, np.inf):
        for place in (0, 99):
            values = np.ones(100, np.float32)
            values[place] = odd
            np.testing.assert_equal(sum_of_squares([values.ctypes.data, 100]), odd)
