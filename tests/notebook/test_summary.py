import keras
import pytest

import trainwatch_widgets as tw


@pytest.fixture(scope="module")
def model():
    image = keras.Input((8, 8, 1))
    conv = keras.layers.Conv2D(4, 3, padding="same", activation="relu", name="conv")(image)
    norm = keras.layers.BatchNormalization(name="norm")(conv)
    pool = keras.layers.GlobalAveragePooling2D(name="pool")(
        keras.layers.Add(name="add")([conv, norm])
    )
    head = keras.Sequential([keras.layers.Dense(3, name="<b>out", trainable=False)], name="head")
    return keras.Model(image, head(pool), name="net")


def test_rows_and_totals_match_a_count_by_hand(model):
    table = tw.model_summary(model).to_dataframe()
    conv, norm, out = (table.loc[name] for name in ("conv", "norm", "head/<b>out"))
    assert (conv.type, conv.output_shape, conv.parameters) == ("Conv2D", (None, 8, 8, 4), 40)
    assert conv.settings.items() >= {"filters": 4, "padding": "same", "activation": "relu"}.items()
    assert (norm.parameters, norm.trainable_parameters) == (16, 8)
    assert (out.parameters, out.trainable, out.inbound) == (15, False, ["pool"])
    assert table.loc["add"].inbound == ["conv", "norm"]
    assert table.attrs == {"parameters": 71, "trainable_parameters": 48}
    assert table.parameters.sum() == model.count_params()


def test_text_and_html_show_every_layer_and_the_totals(model):
    summary = tw.model_summary(model)
    for shown in (str(summary), summary._repr_html_()):
        assert "71 parameters (48 trainable, 23 not)" in shown
        assert "(None, 8, 8, 4)" in shown
        assert "filters=4" in shown
    assert "head/<b>out" in str(summary)
    assert "head/&lt;b&gt;out" in summary._repr_html_()


def test_a_subclassed_model_has_rows_once_it_is_built():
    class Net(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense = keras.layers.Dense(2, name="dense")

        def call(self, x):
            return self.dense(x)

    net = Net()
    with pytest.raises(ValueError, match="not built"):
        tw.model_summary(net)
    net(keras.ops.ones((1, 5)))
    assert tw.model_summary(net).to_dataframe().parameters.to_dict() == {"dense": 12}
    with pytest.raises(TypeError, match="takes a Keras model"):
        tw.model_summary("model.keras")
