"""The half of the zoo that the thresholds were set on."""

import keras
import tensorflow as tf
from keras import layers, ops
from keras.optimizers.schedules import CosineDecay, ExponentialDecay, PiecewiseConstantDecay

from . import data as d
from .models import Scale, chain, cnn, embedding, flatten, mlp, op, recurrent, residual, transformer
from .setup import Setup, adam, freeze_body, sgd

LOGITS = {"loss": keras.losses.SparseCategoricalCrossentropy(from_logits=True)}

dense = Setup("digits-mlp", "MLP", d.digits, mlp())
deep = dense.but("deep-he-sgd", body=mlp([48] * 10, init="he_normal"), optimizer=sgd(0.01))
tanh = dense.but("tanh-mlp", body=mlp(activation="tanh"))
cancer = Setup("cancer-mlp", "MLP", d.cancer, mlp([32, 32]), sgd(0.003), task="binary")
diabetes = Setup("diabetes-mlp", "MLP", d.diabetes, mlp([16]), sgd(0.003), task="values")
fashion = Setup("fashion-mlp-long", "MLP", d.fashion, mlp([128, 64]), steps=3000, epochs=12)
conv = Setup("fashion-cnn", "CNN", lambda: d.fashion((14, 14, 1)), cnn(), sgd(0.02))
rnn = Setup("digits-rnn", "RNN", lambda: d.digits((8, 8)), recurrent(layers.SimpleRNN), adam(3e-3))
lstm = rnn.but("digits-lstm", body=recurrent(layers.LSTM), optimizer=adam(0.01))
former = Setup("digits-transformer", "transformer", lambda: d.digits((8, 8)), transformer())
words = Setup(
    "word-embedding", "embedding", d.words, chain(embedding(d.WORDS), flatten), adam(0.01)
)
coder = Setup(
    "digits-autoencoder",
    "autoencoder",
    lambda: d.itself(d.digits()),
    mlp([48, 16, 48]),
    adam(3e-3),
    task="values",
    steps=400,
    head={"activation": "sigmoid"},
)
gan = Setup(
    "digits-gan",
    "GAN",
    lambda: d.itself(d.digits()),
    mlp([64], "leaky_relu"),
    adam(1e-3, beta_1=0.5),
    task="generate",
    steps=1000,
)
tuned = dense.but(
    "fine-tune-gently", family="fine-tuning", then=lambda model: None, optimizer=adam(1e-5)
)
half = dense.but(
    "float16-scaled",
    policy="mixed_float16",
    optimizer=sgd(1e4),
    compile={"loss_weights": 1e-6},
)

HEALTHY = [
    dense,
    deep,
    tanh,
    cancer,
    diabetes,
    fashion,
    conv,
    rnn,
    lstm,
    former,
    words,
    coder,
    gan,
    tuned,
    half,
    conv.but("bias-before-batchnorm", body=cnn(norm=True)),
    dense.but("zero-residual-branches", body=residual(3, last="zeros")),
    dense.but("layer-scale", body=residual(3, end=lambda name: Scale(1e-6, name=name))),
    dense.but(
        "warm-up-from-zero",
        optimizer=adam(CosineDecay(0.0, 400, warmup_target=2e-3, warmup_steps=600)),
        steps=1000,
    ),
    dense.but("accumulation", optimizer=adam(3e-3, gradient_accumulation_steps=4), steps=400),
    dense.but("frozen-features", family="fine-tuning", then=freeze_body),
    dense.but("batch-of-two", batch=2, steps=2000),
    dense.but("fast-adam", optimizer=adam(0.02), steps=400),
    dense.but("plain-sgd", optimizer=sgd(0.01, 0.0), steps=2000),
    dense.but("logistic-from-zero", body=lambda x: x, head={"kernel_initializer": "zeros"}),
    dense.but("two-sigmoids", body=mlp([64, 64], "sigmoid"), optimizer=adam(0.01), steps=400),
    cancer.but(
        "raw-then-batchnorm",
        data=lambda: d.cancer(raw=True),
        body=chain(lambda: layers.BatchNormalization(momentum=0.9), mlp([32, 32])),
    ),
    diabetes.but(
        "raw-targets", data=lambda: d.diabetes(raw_target=True), optimizer=adam(0.02), steps=1000
    ),
    dense.but(
        "rare-positives",
        data=lambda: d.rare(d.digits(), 10),
        task="binary",
        head={"bias_initializer": keras.initializers.Constant(-5.5)},
    ),
    diabetes.but(
        "huber-bias-at-mean",
        data=lambda: d.diabetes(raw_target=True),
        optimizer=adam(0.1),
        head={"bias_initializer": keras.initializers.Constant(150.0)},
        compile={"loss": "huber"},
    ),
    dense.but("softmax-read-as-logits", compile=LOGITS),
    dense.but("digits-0-to-16", data=lambda: d.digits(top=16), steps=600),
]

SICK = [
    cancer.sick(
        "missing-feature", "non_finite", source="input", data=lambda: d.spoiled(d.cancer(), 0, 300)
    ),
    dense.sick(
        "root-at-zero",
        "non_finite",
        "root",
        source="backward",
        body=chain(mlp([64]), op("root", lambda x: ops.sqrt(x * x)), mlp([64], name="top")),
    ),
    dense.sick(
        "adam-without-epsilon", "non_finite", "dense*", source="update", optimizer=adam(epsilon=0.0)
    ),
    deep.sick("deep-sigmoid", "vanishing_gradients", "dense[0-4]", body=mlp([48] * 10, "sigmoid")),
    deep.sick("tiny-weights", "vanishing_gradients", "dense[0-4]", body=mlp([48] * 10, std=0.01)),
    deep.sick(
        "unit-normal-weights",
        "exploding_gradients",
        "dense[0-4]",
        body=mlp([48] * 10, std=1.0),
        optimizer=adam(),
    ),
    rnn.sick(
        "relu-rnn-gain",
        "exploding_gradients",
        "rnn*",
        body=recurrent(
            layers.SimpleRNN,
            activation="relu",
            recurrent_initializer=keras.initializers.Identity(4.0),
        ),
    ),
    dense.sick("negative-bias", "dead_units", "dense1", body=mlp(bias={1: -3.0})),
    coder.sick("dead-bottleneck", "dead_units", "dense1", body=mlp([48, 16, 48], bias={1: -2.5})),
    tanh.sick("wide-tanh-weights", "saturated_units", "dense0", body=mlp([64] * 3, "tanh", std=3)),
    dense.sick(
        "stopped-gradient",
        "no_gradient",
        "dense[01]",
        body=chain(mlp([16, 8]), op("cut", ops.stop_gradient), mlp([64], name="top")),
    ),
    gan.sick(
        "gan-hard-threshold",
        "no_gradient",
        "generator/*",
        head={"activation": lambda x: (tf.sign(x) + 1) / 2},
    ),
    dense.sick("adam-at-one", "updates_too_large", optimizer=adam(1.0)),
    dense.sick("sgd-at-one", "updates_too_large", optimizer=sgd(1.0)),
    tanh.sick("tanh-hot", "updates_too_large", optimizer=adam(0.3)),
    dense.sick("adam-at-a-tenth", "updates_too_large", optimizer=adam(0.12)),
    dense.sick(
        "rate-leaps", "updates_too_large", optimizer=adam(PiecewiseConstantDecay([90], [1e-3, 0.5]))
    ),
    diabetes.sick(
        "diverging-sgd", "exploding_gradients", "*", body=mlp([16], None), optimizer=sgd(0.6, 0.0)
    ),
    deep.sick(
        "deep-sigmoid-adam",
        "vanishing_gradients",
        "dense[0-4]",
        body=mlp([48] * 10, "sigmoid"),
        optimizer=adam(),
    ),
    dense.sick("three-unit-normal", "exploding_gradients", "dense*", body=mlp(std=1.0)),
    dense.sick("mostly-dead", "dead_units", "dense1", body=mlp(bias={1: -0.9})),
    dense.sick("scaled-twice", "unscaled_input", "dense0", data=lambda: d.digits(top=1 / 255)),
    dense.sick("adam-cold", "updates_too_small", optimizer=adam(3e-6)),
    former.sick("transformer-hot", "updates_too_large", optimizer=adam(0.5)),
    tuned.sick("fine-tune-hot", "updates_too_large", optimizer=adam(0.3)),
    conv.sick("cnn-cold", "updates_too_small", optimizer=sgd(1e-6)),
    words.sick("embedding-plain-sgd", "updates_too_small", optimizer=sgd(1e-4, 0.0)),
    dense.sick(
        "decay-each-step", "updates_too_small", optimizer=adam(ExponentialDecay(1e-3, 1, 0.5))
    ),
    cancer.sick("raw-features", "unscaled_input", "dense0", data=lambda: d.cancer(raw=True)),
    lstm.sick("raw-pixels-lstm", "unscaled_input", "rnn*", data=lambda: d.digits((8, 8), 255)),
    fashion.sick("200-examples", "overfitting", data=lambda: d.few(d.fashion(), 200), steps=1200),
    diabetes.sick(
        "overfitted-diabetes",
        "overfitting",
        body=mlp([128] * 3),
        optimizer=adam(5e-3),
        steps=480,
        epochs=12,
    ),
    dense.sick("constant-weights", "symmetric_units", "dense0", body=mlp(init="ones")),
    tanh.sick(
        "zero-weights", "symmetric_units", "dense0", body=mlp([64] * 3, "tanh", init="zeros")
    ),
    half.sick(
        "float16-unscaled",
        "fp16_underflow",
        "*",
        compile={"loss_weights": 1e-6, "auto_scale_loss": False},
    ),
    dense.sick(
        "softmax-twice", "loss_mismatch", "again", tail=lambda x: layers.Softmax(name="again")(x)
    ),
]
