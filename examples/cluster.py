"""Train on two worker processes of a local Dask cluster, and record one run.

    pip install ".[cluster,demo]"
    python examples/cluster.py cluster.trainwatch

While it runs, a notebook shows it live: tw.Dashboard(tw.follow("cluster.trainwatch")).
"""

import argparse
from pathlib import Path

import numpy as np
from dask.distributed import Client, LocalCluster

import trainwatch_widgets as tw

GLOBAL_BATCH = 64


def build():
    import keras

    # Seeded one by one, because Dask's own threads draw from Python's global generator.
    a, b, c = (keras.initializers.GlorotUniform(seed) for seed in range(3))
    model = keras.Sequential(
        [
            keras.Input((8, 8, 1)),
            keras.layers.Conv2D(8, 3, activation="relu", kernel_initializer=a, name="conv"),
            keras.layers.Flatten(name="flatten"),
            keras.layers.Dense(32, activation="relu", kernel_initializer=b, name="hidden"),
            keras.layers.Dense(10, activation="softmax", kernel_initializer=c, name="head"),
        ]
    )
    model.compile(keras.optimizers.SGD(0.05, momentum=0.9), "sparse_categorical_crossentropy")
    # Inside a distributed step it is too late to make variables.
    model.optimizer.build(model.trainable_variables)
    model.compute_loss(y=np.zeros(1), y_pred=model(np.zeros((1, 8, 8, 1))))
    return model


def batches():
    import tensorflow as tf
    from sklearn.datasets import load_digits

    digits = load_digits()
    images = digits.images[..., None].astype("float32") / 16
    data = tf.data.Dataset.from_tensor_slices((images, digits.target))
    # With one seed, all workers see the same global batches, and each takes its part of them.
    return data.shuffle(len(images), seed=0).batch(GLOBAL_BATCH, drop_remainder=True)


def train(path, epochs, every):
    """Runs on every worker."""
    import tensorflow as tf

    strategy = tf.distribute.MultiWorkerMirroredStrategy()  # before any other use of TensorFlow
    with strategy.scope():
        model = build()
    data = strategy.experimental_distribute_dataset(batches())

    @tf.function(autograph=False)
    def step(batch):
        return strategy.run(model.train_step, (batch,))

    watch = tw.Watch(every=every, path=path, overwrite=True, name="digits on two workers")
    step = watch.wrap(step, model, model.optimizer)
    for _ in range(epochs):
        model.reset_metrics()
        for batch in data:
            step(batch)
        watch.end_epoch(model.get_metrics_result())
    watch.finish()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("path", nargs="?", default="cluster.trainwatch", help="the run file")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--every", type=int, help="sample every n steps; by default, by budget")
    options = parser.parse_args()
    path = Path(options.path).absolute()

    local = LocalCluster(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0"
    )
    with local, Client(local) as client:
        job = (train, path, options.epochs, options.every or "auto")
        workers = tw.training.tf_configs(client)
        client.gather([client.submit(*job, workers=[address], pure=False) for address in workers])

    run = tw.load(path)
    loss = run.metric("loss", per="epoch").values
    print(run, f"Loss from {loss[0]:.3f} to {loss[-1]:.3f}.", sep="\n")


if __name__ == "__main__":
    main()
