"""Each private name of Keras or TensorFlow. If one fails here, it has moved: see private.py."""

import keras
import numpy as np
import tensorflow as tf

from tests.capture.reference import data, fit, mlp
from trainwatch_widgets.capture import private


def test_a_models_structure():
    x = keras.Input((2,))
    dense = keras.layers.Dense(1)
    model = keras.Model(x, y := dense(x))
    assert private.sublayers(model)[-1] is dense
    assert private.is_group(model) and not private.is_group(dense)
    ((inputs, outputs),) = private.calls_of(dense)
    assert inputs[0] is x and outputs[0] is y
    assert private.maker_of(y) == (dense, 0)


def test_masks_and_logits():
    masked = keras.layers.Masking()(np.array([[[0.0], [1.0]]]))
    assert private.mask_of(masked).numpy().tolist() == [[False, True]]
    copy = tf.identity(squashed := keras.activations.softmax(tf.ones((1, 2))))
    assert private.has_logits(squashed) and not private.has_logits(copy)
    private.carry(squashed, copy)
    assert private.has_logits(copy)


def test_the_train_function_and_the_optimizers_count():
    model = mlp(keras.optimizers.SGD(gradient_accumulation_steps=2), loss_weights=0.5)
    fit(model, *data(5))
    assert private.is_plain_train_function(model.train_function)
    assert private.batches_applied(model.optimizer) == 3
    assert private.loss_weights(model) == 0.5
    assert private.reduce_logs({"loss": tf.constant(2.0)}, model.distribute_strategy)["loss"] == 2


def test_the_inside_of_a_tf_function():
    seen = []

    @tf.function(jit_compile=True, reduce_retracing=True)
    def function(x):
        seen.append(private.in_xla())
        return tf.random.normal(()) if x > 0 else x

    graph = function.get_concrete_function(tf.constant(1.0)).graph
    assert (seen, private.in_xla()) == ([True], False)
    assert "RandomStandardNormal" in private.operation_types(graph)  # inside the branch
    code, options = private.unwrap(function)
    assert options == {"jit_compile": True, "reduce_retracing": True}
    assert tf.function(code, autograph=False)(tf.constant(-1.0)) == -1


def test_autograph_leaves_a_marked_function_alone():
    def caller_of():
        import inspect

        return inspect.currentframe().f_code.co_name

    private.unconverted(caller_of)
    assert tf.function(lambda: tf.constant(caller_of()))() == b"caller_of"


def test_the_objects_in_a_checkpoint(tmp_path):
    path = tf.train.Checkpoint(gain=tf.Variable(1.0)).write(str(tmp_path / "saved"))
    root, *_ = private.checkpoint_objects(tf.train.load_checkpoint(path))
    assert [child.local_name for child in root.children] == ["gain"]
