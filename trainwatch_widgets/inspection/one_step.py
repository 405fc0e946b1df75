"""`tw.inspect`: one forward and backward pass, with no update."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import asdict, replace
from typing import Any

import keras
import tensorflow as tf

from .. import diagnose
from ..capture.framer import Framer
from ..capture.harvest import read
from ..monitors import arguments
from ..monitors.batches import Batch, each, joined
from ..monitors.forward import call, check_model
from ..monitors.harmless import Harmless
from ..monitors.source import Source
from ..run import Run

_NO_LOSS = "With no targets there is no loss, so there are no gradients. Pass y to have them."


def inspect(
    model: Any,
    x: Any,
    y: Any = None,
    sample_weight: Any = None,
    *,
    loss: str | Callable[[Any, Any], Any] | None = None,
    batch_size: int = 256,
) -> Run:
    """Run one batch forward and backward with `training=True`, to check an initialisation.

    Returns a Run of one frame, with its findings. The model is left as it was.

    Example:
        run = tw.inspect(model, x_train, y_train)
        run.findings

    Args:
        x: the inputs; or a tf.data.Dataset or PyDataset that also holds the targets.
        loss: a Keras loss, its name or `f(y, prediction)`; by default the one it is compiled with.
        batch_size: the first so many samples are used.
    """
    check_model(model, "inspect")
    batch = _first_batch(model, x, y, sample_weight, arguments.whole("batch_size", batch_size))
    own_loss = None if loss is None else keras.losses.get(loss)
    is_compiled = getattr(model, "loss", None) is not None or _has_own_loss(model)
    if batch.y is not None and own_loss is None and not is_compiled:
        raise ValueError(
            f"The model {model.name!r} has no loss. Compile it with one, "
            'or pass one, as in inspect(model, x, y, loss="mse").'
        )

    def step(batch: Batch) -> Any:
        with tf.GradientTape() as tape:
            prediction = call(model, batch.x, training=True)
            if own_loss is not None:
                value = _given_loss(own_loss, batch, prediction) + sum(model.losses)
            elif batch.y is not None or _has_own_loss(model):
                value = model.compute_loss(batch.x, batch.y, prediction, batch.sample_weight)
            elif model.losses and not is_compiled:
                value = tf.add_n([tf.reduce_sum(term) for term in model.losses])
            else:
                return None
            optimizer = getattr(model, "optimizer", None)
            scaled = optimizer.scale_loss(value) if optimizer else value
        if model.trainable_weights:
            tape.gradient(scaled, model.trainable_weights)
        return value

    harmless = Harmless(step, [model])
    try:
        value, capture = harmless(batch)
    finally:
        harmless.restore()

    run = Run(model.name)
    store = run._store
    store.update_info(status="finished", step=0, purpose="inspection", samples=batch.size)
    store.append("frames", 0, Framer(store).frame(replace(capture, before=read(capture.layout))))
    if value is None:
        store.notice(_NO_LOSS)
    else:
        store.add_metrics("batches", 0, {"loss": float(value)})
    store.put("findings", [asdict(finding) for finding in diagnose.check(run)])
    return run


def _first_batch(model: Any, x: Any, y: Any, sample_weight: Any, size: int) -> Batch:
    data = x if y is None and sample_weight is None else (x, y, sample_weight)
    if data is not x and isinstance(x, tf.data.Dataset | keras.utils.PyDataset):
        raise ValueError("A data set brings its own targets and weights, so pass it alone.")
    with closing(Source(data, "data", size).read(model, size)) as blocks:
        return next(joined(list(blocks)))


def _has_own_loss(model: Any) -> bool:
    own = getattr(type(model), "compute_loss", None)
    return own is not None and own is not keras.Model.compute_loss


def _given_loss(loss: Any, batch: Batch, prediction: Any) -> Any:
    if isinstance(loss, keras.losses.Loss):
        return loss(batch.y, prediction, batch.sample_weight)
    prediction = each(_wide, prediction)
    values = _wide(loss(each(lambda y: _like(y, prediction), batch.y), prediction))
    if batch.sample_weight is not None:
        weights = tf.cast(batch.sample_weight, values.dtype)
        values *= weights[(..., *[None] * (values.shape.rank - weights.shape.rank))]
    return tf.reduce_mean(values)


def _wide(tensor: Any) -> Any:
    return tensor if tensor.dtype == tf.float64 else tf.cast(tensor, tf.float32)


def _like(y: Any, prediction: Any) -> Any:
    """Targets as Keras hands them to a loss function: as floats of the prediction's type."""
    return y if y.dtype == tf.string else tf.cast(y, tf.nest.flatten(prediction)[0].dtype)
