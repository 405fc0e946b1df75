"""Each private name of Keras or TensorFlow. If one fails here, it has moved: see private.py."""

import keras
import numpy as np
import tensorflow as tf

from tests.tensorflow.reference import data, fit, mlp
from trainwatch_widgets.frameworks.keras.private import mask_of, unconverted
from trainwatch_widgets.frameworks.tensorflow import private


def test_an_eager_tensor_is_read_in_place():
    tensor = tf.constant([[1.0, 2.0]])
    assert isinstance(tensor, private.EagerTensor) and private.shape_of(tensor) == (1, 2)
    assert private.view(tensor).tolist() == [[1, 2]]
    assert np.shares_memory(private.view(tensor), private.view(tensor))


def test_a_variable_that_was_read_keeps_its_value_through_an_update():
    variable = tf.Variable([1.0, 2.0])
    before = private.read(variable)
    variable.assign_add([1.0, 1.0])
    variable.scatter_add(tf.IndexedSlices(tf.ones(1), tf.constant([0])))
    between = private.read(variable)
    variable.scatter_add(tf.IndexedSlices(tf.ones(1), tf.constant([0])))
    assert (before.numpy().tolist(), between.numpy().tolist()) == ([1, 2], [3, 3])


def test_many_variables_are_read_at_once():
    variables = [tf.Variable([1.0, 2.0]), tf.Variable(3, dtype=tf.int64)]
    read = private.reader(variables)
    before = read()
    assert np.shares_memory(private.view(before[0]), private.view(read()[0]))
    for variable in variables:
        variable.assign_add(variable)
    assert [x.numpy().tolist() for x in (*before, *read())] == [[1, 2], 3, [2, 4], 6]
    assert private.reader([])() == []


def test_a_flat_call_takes_its_arguments_in_the_order_of_their_keys():
    gain = tf.Variable(2.0)
    given = {"b": tf.constant(1.0), "a": tf.constant(10.0)}
    concrete = tf.function(lambda x: [gain * x["a"], x["b"]]).get_concrete_function(given)
    assert [*map(float, private.call_flat(concrete, [given["a"], given["b"]]))] == [20, 1]
    with tf.GradientTape():
        assert private.is_taping()
    assert not private.is_taping()


def test_a_traced_function_is_given_more_outputs():
    gain, x, inner = tf.Variable(2.0), tf.constant(3.0), []

    @tf.function
    def function(x):
        inner.append(gain * x)
        return {"square": inner[0] ** 2}

    concrete = function.get_concrete_function(x)
    with concrete.graph.as_default():
        widened = private.Widened(concrete, [inner[0] + 1, inner[0]])
    assert [*map(float, private.call_flat(widened.concrete, [x]))] == [36, 7, 6]
    for call in (lambda x: widened(x)[0], concrete):
        with tf.GradientTape() as tape:
            square = call(x)["square"]
        assert (float(square), float(tape.gradient(square, gain))) == (36, 36)
    assert len(inner) == 1


def test_a_graph_is_optimised_without_being_run():
    calls, x = tf.Variable(0.0), tf.ones(3)
    concrete = tf.function(lambda x: x * calls.assign_add(1.0)).get_concrete_function(x)
    private.optimise(concrete, [x])
    assert private.optimises_without_running() and not calls.numpy()
    assert concrete(x).numpy().tolist() == [1, 1, 1]


def test_a_barrier_keeps_values_and_shape():
    function = tf.function(private.behind_barrier, jit_compile=True)
    assert function.get_concrete_function(tf.TensorSpec([2])).output_shapes == [2]
    assert function(tf.constant([1.0, 2.0])).numpy().tolist() == [1, 2]


def test_masks_and_logits():
    masked = keras.layers.Masking()(np.array([[[0.0], [1.0]]]))
    assert mask_of(masked).numpy().tolist() == [[False, True]]
    copy = tf.identity(squashed := keras.activations.softmax(tf.ones((1, 2))))
    assert private.has_logits(squashed) and not private.has_logits(copy)
    private.carry(squashed, copy)
    assert private.has_logits(copy)


def test_the_train_function():
    model = mlp()
    fit(model, *data(5))
    assert private.is_plain_train_function(model.train_function)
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

    unconverted(caller_of)
    assert tf.function(lambda: tf.constant(caller_of()))() == b"caller_of"


def test_the_objects_in_a_checkpoint(tmp_path):
    path = tf.train.Checkpoint(gain=tf.Variable(1.0)).write(str(tmp_path / "saved"))
    root, *_ = private.checkpoint_objects(tf.train.load_checkpoint(path))
    assert [child.local_name for child in root.children] == ["gain"]
