"""What a Watch keeps is bounded by true bytes, and goes when it does."""

import gc
import tracemalloc
import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf

import trainwatch_widgets as tw
from tests.tensorflow.reference import compiled, fit
from trainwatch_widgets.evidence import recent_batches
from trainwatch_widgets.frameworks.tensorflow.tensors import TENSORS
from trainwatch_widgets.record import memory

# Each makes a batch that holds at least n bytes.
BATCHES = {
    "dense": lambda n: tf.zeros((4, n // 16)),
    "bool": lambda n: tf.zeros(n, tf.bool),
    "strings": lambda n: tf.constant([b"x" * (n // 4)] * 4),
    "ragged strings": lambda n: tf.ragged.constant([[b"x" * (n // 2)], [b"y" * (n // 2), b""]]),
    "ragged splits": lambda n: tf.RaggedTensor.from_row_lengths([], tf.zeros(n // 8, tf.int64)),
    "sparse": lambda n: tf.sparse.from_dense(tf.ones((1, n // 16), tf.int8)),
    "numpy objects": lambda n: np.array([b"x" * n], object),
    "bytes": lambda n: [b"x" * n],
}


@pytest.mark.parametrize("kind", BATCHES)
def test_kept_batches_are_bounded_as_they_grow(monkeypatch, kind):
    monkeypatch.setattr(memory, "LEAST", 1_600_000)  # a sixteenth is for recent batches
    kept, sizes = (
        recent_batches.RecentBatches(TENSORS, memory.MemoryBudget()),
        range(1600, 32_000, 1600),
    )
    for step, size in enumerate(sizes):
        kept.add(step, ({"x": BATCHES[kind](size)}, None))
    assert 70_000 < sum(sizes[step] for step, _ in kept) <= 100_000


def test_of_huge_batches_only_the_newest_is_kept():
    kept, alive = recent_batches.RecentBatches(TENSORS, memory.MemoryBudget()), []
    for step in range(3):
        kept.add(step, batch := np.empty(100 << 20, np.uint8))
        alive.append(weakref.ref(batch))
    assert [ref() is not None for ref in alive] == [False, False, True]
    kept.give_back(2)
    assert not kept


def test_a_batch_is_known_to_be_dropped_some_steps_before(monkeypatch):
    monkeypatch.setattr(memory, "LEAST", 160_000)  # room for ten batches
    kept = recent_batches.RecentBatches(TENSORS, memory.MemoryBudget())
    for step in range(8):
        kept.add(step, np.empty(1000, np.uint8))
    expected = {more: kept.would_drop(2, more) for more in range(1, 8)}
    for more in expected:
        kept.add(7 + more, np.empty(1000, np.uint8))
        assert expected[more] == (kept.at(2) is None) == (more >= 5)


def test_no_scratch_outlives_the_watch():
    stack = [keras.Input((64,), dtype="int32"), keras.layers.Embedding(9, 4)]
    model = compiled(keras.Sequential([*stack, keras.layers.Dense(100_000)]))
    tokens = np.zeros((1, 64), "int32")
    tracemalloc.start()
    fit(model, tokens, tokens, callbacks=[tw.Watch()])
    del model
    gc.collect()
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < 20e6  # the output alone is 26 MB
