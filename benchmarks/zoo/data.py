"""Real data that needs no download, as (x, y, x_val, y_val).

Digits, breast cancer, wine and diabetes come with scikit-learn. Fashion-MNIST (Xiao, Rasul and
Vollgraf, Zalando Research) is Debian's dataset-fashion-mnist. The text is Python's own manual.
"""

import gzip
import os
import re
from collections import Counter
from functools import cache
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from sklearn import datasets

Data = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]
FASHION = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))
WORDS, CHARACTERS = 1000, 128


def _split(x: np.ndarray, y: np.ndarray) -> Data:
    order = np.random.default_rng(0).permutation(len(x))
    val, train = np.split(order, [min(len(x) // 5, 512)])
    x = x.astype("float32") if x.dtype.kind == "f" else x
    return x[train], y[train], x[val], y[val]


def _standard(x: np.ndarray) -> np.ndarray:
    return (x - x.mean(0)) / x.std(0)


def digits(shape: tuple[int, ...] = (64,), top: float = 1.0) -> Data:
    x, y = datasets.load_digits(return_X_y=True)
    return _split(x.reshape(-1, *shape) * top / 16, y)


def cancer(raw: bool = False) -> Data:
    x, y = datasets.load_breast_cancer(return_X_y=True)
    return _split(x if raw else _standard(x), y.astype("float32")[:, None])


def wine(raw: bool = False) -> Data:
    x, y = datasets.load_wine(return_X_y=True)
    return _split(x if raw else _standard(x), y)


def diabetes(raw_target: bool = False, raw: bool = False) -> Data:
    x, y = datasets.load_diabetes(return_X_y=True, scaled=False)
    y = (y if raw_target else _standard(y)).astype("float32")[:, None]
    return _split(x if raw else _standard(x), y)


@cache
def _fashion() -> tuple[np.ndarray, np.ndarray]:
    def read(name: str, header: int) -> np.ndarray:
        return np.frombuffer(gzip.decompress((FASHION / name).read_bytes()), "u1", offset=header)

    images = read("t10k-images-idx3-ubyte.gz", 16).reshape(-1, 14, 2, 14, 2).mean((2, 4))
    return images, read("t10k-labels-idx1-ubyte.gz", 8).astype(int)


def fashion(shape: tuple[int, ...] = (196,), top: float = 1.0) -> Data:
    """At half size, 14 x 14."""
    x, y = _fashion()
    return _split(x.reshape(-1, *shape) * top / 255, y)


def _windows(tokens: np.ndarray, length: int) -> Data:
    starts = np.random.default_rng(0).choice(len(tokens) - length, 20_000, replace=False)
    return _split(tokens[starts[:, None] + np.arange(length)], tokens[starts + length])


def _text() -> str:
    return " ".join(" ".join(topics[name] for name in sorted(topics)).lower().split())


def characters() -> Data:
    """Twelve characters, and the next."""
    return _windows(np.frombuffer(_text().encode("ascii", "ignore"), "u1").astype("int32"), 12)


def words() -> Data:
    """Four words, and the next."""
    found = re.findall("[a-z]+", _text())
    ids = {word: i for i, (word, _) in enumerate(Counter(found).most_common(WORDS))}
    return _windows(np.array([ids[word] for word in found if word in ids], "int32"), 4)


def itself(data: Data) -> Data:
    return data[0], data[0], data[2], data[2]


def few(data: Data, count: int) -> Data:
    return data[0][:count], data[1][:count], data[2], data[3]


def rare(data: Data, count: int) -> Data:
    """Is it a zero? With only `count` of them left to train on."""
    x, y = data[0], data[1] == 0
    kept = ~y | (np.cumsum(y) <= count)
    return (
        x[kept],
        y[kept, None].astype("float32"),
        data[2],
        (data[3][:, None] == 0).astype("float32"),
    )


def spoiled(data: Data, part: int, row: int, value: float = np.nan) -> Data:
    """With one bad number in the inputs (part 0) or the targets (part 1)."""
    x, y = data[0].copy(), data[1].copy()
    (x, y)[part][row : row + 1].flat[-1] = value
    return x, y, data[2], data[3]
