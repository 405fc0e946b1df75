"""The half of the zoo that measures the rules. It shares no set-up with the other."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops
from keras.optimizers.schedules import CosineDecay

from . import data as d
from .models import chain, cnn, embedding, flatten, mlp, op, recurrent, residual, transformer
from .setup import Setup, adam, add_lora, fresh_head, sgd

CONSTANT = keras.initializers.Constant(0.05)

dense = Setup("fashion-mlp", "MLP", d.fashion, mlp([96, 48]), sgd(0.02), steps=300)
wine = Setup("wine-tanh", "MLP", d.wine, mlp([24, 24], "tanh"), adam(3e-3))
cancer = Setup("cancer-adam", "MLP", d.cancer, mlp([24]), task="binary")
diabetes = Setup("diabetes-elu", "MLP", d.diabetes, mlp([16, 16], "elu"), task="values")
conv = Setup("digits-cnn", "CNN", lambda: d.digits((8, 8, 1)), cnn([16, 16, 16]), adam(3e-3))
deep = conv.but("deep-cnn", body=cnn([12] * 8, init="he_normal"), optimizer=sgd(0.01))
skips = dense.but(
    "zero-gamma-residuals",
    body=residual(
        8, end=lambda name: layers.BatchNormalization(momentum=0.9, gamma_initializer="zeros")
    ),
    optimizer=adam(),
)
gru = Setup("fashion-gru", "RNN", lambda: d.fashion((14, 14)), recurrent(layers.GRU), adam(0.01))
rnn = gru.but("fashion-rnn", body=recurrent(layers.SimpleRNN, 48), optimizer=adam(2e-3))
former = Setup(
    "character-transformer",
    "transformer",
    d.characters,
    chain(embedding(d.CHARACTERS), transformer(2, "after", "relu")),
    adam(CosineDecay(0.0, 340, warmup_target=3e-3, warmup_steps=60)),
    steps=400,
)
letters = Setup(
    "character-embedding",
    "embedding",
    d.characters,
    chain(embedding(d.CHARACTERS), flatten, mlp([96])),
    adam(3e-3),
    steps=2000,
    epochs=10,
)
coder = Setup(
    "fashion-autoencoder",
    "autoencoder",
    lambda: d.itself(d.fashion()),
    mlp([64, 32, 16, 32, 64], "selu", init="lecun_normal"),
    task="values",
    steps=600,
    head={"activation": "sigmoid"},
    compile={"loss": "binary_crossentropy"},
)
gan = Setup(
    "fashion-gan",
    "GAN",
    lambda: d.itself(d.fashion()),
    mlp([48, 96]),
    adam(5e-4, beta_1=0.5),
    task="generate",
    steps=2000,
)
tuned = conv.but("fine-tune-new-head", family="fine-tuning", then=fresh_head, optimizer=adam(3e-4))
half = Setup(
    "float16-autoencoder",
    "autoencoder",
    lambda: d.itself(d.digits()),
    mlp([32, 32]),
    adam(3e-3, epsilon=1e-12),
    task="values",
    policy="mixed_float16",
    compile={"loss_weights": 2e-5},
)

HEALTHY = [
    dense,
    wine,
    cancer,
    diabetes,
    conv,
    deep,
    skips,
    gru,
    rnn,
    former,
    letters,
    coder,
    gan,
    tuned,
    half,
    conv.but(
        "rescaling-layer",
        data=lambda: d.digits((8, 8, 1), 255),
        body=chain(lambda: layers.Rescaling(1 / 255), cnn()),
    ),
    dense.but("raw-dense-batchnorm", data=lambda: d.fashion(top=255), body=mlp([64], norm=True)),
    dense.but("lora", family="fine-tuning", then=add_lora, optimizer=adam()),
    dense.but("zero-head", head={"kernel_initializer": "zeros"}),
    dense.but("heavy-dropout", body=mlp([128, 128], dropout=0.5), optimizer=adam(), steps=1000),
    dense.but("decay-to-zero", optimizer=sgd(CosineDecay(0.05, 2500)), steps=4000, epochs=10),
    dense.but(
        "lion-silu", body=mlp([64] * 4, "silu"), optimizer=lambda: keras.optimizers.Lion(3e-4)
    ),
    dense.but("bfloat16", policy="mixed_bfloat16"),
    dense.but(
        "loss-scale-skips",
        policy="mixed_float16",
        body=mlp([32]),
        optimizer=lambda: keras.optimizers.LossScaleOptimizer(adam()(), 2.0**24, 20),
    ),
    dense.but(
        "logits-clipped-adamw",
        head={"activation": None},
        compile={"loss": keras.losses.SparseCategoricalCrossentropy(from_logits=True)},
        optimizer=lambda: keras.optimizers.AdamW(3e-3, 0.1, global_clipnorm=0.5),
    ),
    gru.but("bidirectional-lstm", body=recurrent(layers.LSTM, 16, both_ways=True), steps=400),
    coder.but(
        "sparse-autoencoder",
        body=mlp([96], activity_regularizer=keras.regularizers.L1(1e-5)),
        optimizer=adam(3e-3),
    ),
    diabetes.but("noisy-linear-plateau", body=lambda x: x, optimizer=sgd(1e-3), steps=3000),
]

SICK = [
    diabetes.sick(
        "missing-target", "non_finite", source="target", data=lambda: d.spoiled(d.diabetes(), 1, 77)
    ),
    gru.sick(
        "infinite-pixel",
        "non_finite",
        source="input",
        data=lambda: d.spoiled(d.few(d.fashion((14, 14)), 4000), 0, 9, np.inf),
    ),
    dense.sick(
        "log-of-drifting-output",
        "non_finite",
        "log",
        source="forward",
        body=chain(mlp([96], None), op("log", lambda x: ops.log(x + 3)), mlp([48], name="top")),
    ),
    coder.sick(
        "unclipped-log-loss",
        "non_finite",
        source="loss",
        head={"activation": None},
        compile={"loss": lambda y, p: -ops.mean(y * ops.log(p) + (1 - y) * ops.log(1 - p), -1)},
    ),
    deep.sick("sigmoid-cnn", "vanishing_gradients", "conv[0-3]", body=cnn([12] * 8, "sigmoid")),
    deep.sick(
        "faint-tanh", "vanishing_gradients", "conv[0-3]", body=cnn([12] * 8, "tanh", std=0.01)
    ),
    conv.sick("loud-cnn", "exploding_gradients", "conv[0-2]", body=cnn([16] * 5, std=1.0)),
    skips.sick("unnormalised-residuals", "exploding_gradients", "block*", body=residual(20)),
    conv.sick("dead-convolution", "dead_units", "conv1", body=cnn([16, 16, 16], bias={1: -2.0})),
    diabetes.sick(
        "relu-output",
        "dead_units",
        "head",
        head={"activation": "relu", "bias_initializer": keras.initializers.Constant(-4.0)},
    ),
    gan.sick("dead-generator", "dead_units", "generator/dense1", body=mlp([48, 96], bias={1: -4})),
    rnn.sick(
        "saturated-rnn",
        "saturated_units",
        "rnn*",
        body=recurrent(
            layers.SimpleRNN, 48, recurrent_initializer=keras.initializers.Orthogonal(9)
        ),
    ),
    dense.sick(
        "stuck-sigmoids", "saturated_units", "dense1", body=mlp([96, 48], "sigmoid", bias={1: 9})
    ),
    coder.sick(
        "rounded-code",
        "no_gradient",
        "dense[01]",
        body=chain(mlp([64, 16], "tanh"), op("round", tf.round), mlp([64], name="top")),
    ),
    letters.sick(
        "detached-embedding",
        "no_gradient",
        "embedding",
        body=chain(embedding(d.CHARACTERS), op("cut", ops.stop_gradient), flatten, mlp([96])),
    ),
    conv.sick("cnn-hot", "updates_too_large", optimizer=adam(0.5)),
    gru.sick("gru-hot", "updates_too_large", optimizer=adam(1.0)),
    coder.sick("autoencoder-hot", "updates_too_large", optimizer=adam(0.2)),
    former.sick("transformer-cold", "updates_too_small", optimizer=adam(1e-7)),
    tuned.sick("new-head-cold", "updates_too_small", optimizer=sgd(1e-8)),
    wine.sick("raw-wine", "unscaled_input", "dense0", data=lambda: d.wine(raw=True)),
    dense.sick("raw-pixels", "unscaled_input", "dense0", data=lambda: d.fashion(top=255)),
    letters.sick("500-windows", "overfitting", data=lambda: d.few(d.characters(), 500), steps=600),
    conv.sick("constant-filters", "symmetric_units", "conv0", body=cnn([16] * 3, init=CONSTANT)),
    half.sick(
        "float16-autoencoder-unscaled",
        "fp16_underflow",
        "*",
        compile={"loss_weights": 2e-5, "auto_scale_loss": False},
    ),
    dense.sick("logits-as-probabilities", "loss_mismatch", "head", head={"activation": None}),
    cancer.sick("softmax-of-one", "loss_mismatch", "head", head={"activation": "softmax"}),
]

# Written after the first scoring had led to two changes in the rules, and never tuned on.
HEALTHY += [
    dense.but(
        "rmsprop-leaky", body=mlp([64] * 5, "leaky_relu"), optimizer=keras.optimizers.RMSprop
    ),
    dense.but(
        "zero-head-adagrad",
        head={"kernel_initializer": "zeros"},
        optimizer=lambda: keras.optimizers.Adagrad(0.01),
    ),
    letters.but(
        "character-lstm",
        family="RNN",
        body=chain(embedding(d.CHARACTERS), recurrent(layers.LSTM)),
        steps=400,
    ),
    wine.but("long-after-convergence", steps=2000, epochs=20),
]
SICK += [
    wine.sick(
        "late-inverse-root",
        "non_finite",
        "root",
        source="forward",
        body=chain(
            mlp([24], None),
            op("root", lambda x: ops.rsqrt(x + 6)),
            lambda: layers.BatchNormalization(),
        ),
        optimizer=adam(0.05),
    ),
    dense.sick(
        "eight-sigmoids", "vanishing_gradients", "dense[0-3]", body=mlp([48] * 8, "sigmoid")
    ),
    coder.sick(
        "loud-selu",
        "exploding_gradients",
        "dense[0-2]",
        body=mlp([64, 32, 16, 32, 64], "selu", std=1.0),
    ),
    former.sick(
        "dead-readout",
        "dead_units",
        "dense0",
        body=chain(embedding(d.CHARACTERS), transformer(), mlp([32], bias={0: -8.0})),
    ),
    conv.sick(
        "wide-tanh-filters", "saturated_units", "conv[01]", body=cnn([16] * 3, "tanh", std=2.0)
    ),
    gru.sick(
        "signed-state",
        "no_gradient",
        "rnn*",
        body=chain(recurrent(layers.GRU), op("sign", tf.sign)),
    ),
    dense.sick("rmsprop-hot", "updates_too_large", optimizer=lambda: keras.optimizers.RMSprop(0.3)),
    gan.sick("gan-cold", "updates_too_small", optimizer=adam(1e-8), steps=400),
    rnn.sick(
        "rnn-adadelta", "updates_too_small", optimizer=lambda: keras.optimizers.Adadelta(1e-4)
    ),
    conv.sick(
        "raw-digits-cnn",
        "unscaled_input",
        "conv0",
        data=lambda: d.digits((8, 8, 1), 255),
        optimizer=sgd(0.02),
    ),
    wine.sick(
        "constant-tanh",
        "symmetric_units",
        "dense0",
        body=mlp([24, 24], "tanh", init=CONSTANT),
        head={"kernel_initializer": CONSTANT},
    ),
    diabetes.sick("sigmoid-for-values", "loss_mismatch", "head", head={"activation": "sigmoid"}),
]
