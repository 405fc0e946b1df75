import keras
import pytest
from sklearn.datasets import load_digits

import trainwatch_widgets as tw


@pytest.fixture(scope="session")
def trained():
    """The Watch and the History of a short, real `fit`."""
    x, y = load_digits(return_X_y=True)
    keras.utils.set_random_seed(0)
    model = keras.Sequential(
        [
            keras.Input((64,)),
            keras.layers.Dense(12, activation="relu", name="hidden"),
            keras.layers.Dropout(0.1, name="dropout"),
            keras.layers.Dense(10, activation="softmax", name="digit"),
        ]
    )
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    watch = tw.Watch(every=2, name="digits")
    history = model.fit(
        x[:200] / 16, y[:200], epochs=4, validation_split=0.2, verbose=0, callbacks=[watch]
    )
    return watch, history
