import keras
import numpy as np
import pytest


@pytest.fixture
def data():
    x = np.random.default_rng(0).normal(size=(32, 4)).astype("float32")
    return x, x[:, :1] - 2 * x[:, 1:2]


@pytest.fixture
def model():
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1, name="out")])
    model.compile(keras.optimizers.SGD(0.02, momentum=0.5), "mse")
    return model
