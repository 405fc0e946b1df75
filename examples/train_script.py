"""A plain training script that streams its run to a file.

    python train_script.py runs/digits.trainwatch

Watch it from anywhere that sees the file: `trainwatch view runs/digits.trainwatch`, or
`tw.follow` as in follow.ipynb.
"""

import argparse

import keras
from sklearn.datasets import load_digits

import trainwatch_widgets as tw

parser = argparse.ArgumentParser(description="Train on scikit-learn's digits.")
parser.add_argument("path", help="the run file to write")
parser.add_argument("--epochs", type=int, default=60)
options = parser.parse_args()

x, y = load_digits(return_X_y=True)
keras.utils.set_random_seed(0)
model = keras.Sequential(
    [
        keras.Input((64,)),
        keras.layers.Dense(64, activation="relu", name="hidden_1"),
        keras.layers.Dropout(0.2, name="dropout"),
        keras.layers.Dense(32, activation="relu", name="hidden_2"),
        keras.layers.Dense(10, activation="softmax", name="classes"),
    ]
)
model.compile(keras.optimizers.Adam(3e-4), "sparse_categorical_crossentropy", metrics=["accuracy"])

watch = tw.Watch(path=options.path, name="digits")
model.fit(x / 16, y, epochs=options.epochs, validation_split=0.2, callbacks=[watch], verbose=2)
