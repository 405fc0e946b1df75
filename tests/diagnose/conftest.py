import keras
import pytest
from sklearn.datasets import load_digits

import trainwatch_widgets as tw


@pytest.fixture(scope="session")
def digits():
    x, y = load_digits(return_X_y=True)
    return (x[:1600] / 16).astype("float32"), y[:1600]


@pytest.fixture(scope="session")
def classifier():
    def build(*hidden, optimizer="adam", seed=0, **options):
        """`hidden` makes the layers, after the seed is set."""
        keras.utils.set_random_seed(seed)
        layers = [layer for make in hidden for layer in keras.tree.flatten(make())]
        head = keras.layers.Dense(10, "softmax", name="head")
        model = keras.Sequential([keras.Input((64,)), *layers, head])
        model.compile(optimizer, "sparse_categorical_crossentropy", **options)
        return model

    return build


@pytest.fixture(scope="session")
def dead_model(classifier):
    def hidden():
        negative = keras.initializers.Constant(-3.0)
        return [
            keras.layers.Dense(32, "relu", name="first"),
            keras.layers.Dense(32, "relu", bias_initializer=negative, name="second"),
            keras.layers.Dense(32, "relu", name="third"),
        ]

    return lambda: classifier(hidden)


@pytest.fixture(scope="session")
def dead_run(dead_model, digits):
    watch = tw.Watch(name="dead")
    dead_model().fit(*digits, epochs=4, verbose=0, callbacks=[watch])
    return watch.run
