"""Keras models on the TensorFlow back end."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import tensorflow as tf

from ...protocols.layout import Layout
from ...protocols.model import IsolatedPass, Tracing
from ...protocols.state import Variable
from ...protocols.tensors import Array
from ...record.recorder import Recorder
from ..keras import passes
from ..keras.model import KerasModel
from ..keras.objective import overrides
from . import private
from .backend import BACKEND
from .fit import TensorFlowStandIn
from .isolated import AnyBatchPass, GraphReplayPass, can_replay
from .loop import wrapped
from .passes import forward_and_backward
from .taps import TapeRecording
from .variables import described


class TensorFlowModel(KerasModel):
    backend, stand_in, recording_kind = BACKEND, TensorFlowStandIn, TapeRecording

    def __init__(self, networks: Sequence[Any], given: Sequence[Any] | None = None) -> None:
        super().__init__(networks, given)
        # By the ids of some variables, which are held so that no others get those ids.
        self._readers: dict[tuple[int, ...], tuple[Callable[[], list[Array]], Sequence[Any]]] = {}

    @property
    def versions(self) -> Mapping[str, str]:
        return {**super().versions, "tensorflow": tf.__version__}

    def read(self, layout: Layout) -> dict[str, Array]:
        values = self.peek([weight.variable for weight in layout.weights])
        return {weight.name: value for weight, value in zip(layout.weights, values, strict=True)}

    def peek(self, variables: Sequence[Any]) -> list[Array]:
        if (key := tuple(map(id, variables))) not in self._readers:
            self._readers[key] = private.reader([one.value for one in variables]), variables
        return self._readers[key][0]()

    def state(self) -> Sequence[Variable]:
        owned = self.owned()
        if any(isinstance(one.variable.value, tf.distribute.DistributedValues) for one in owned):
            return ()
        return [described(*one) for one in owned]

    def replay_of_fit(self) -> Callable[[], IsolatedPass] | None:
        network = self.networks[0]
        # The user's own eager code may do anything in Python, and could not be taken back.
        if not can_replay(self) or (network.run_eagerly and overrides(network, "train_step")):
            return None
        return partial(GraphReplayPass, network.train_step, self)

    def wrap(self, step: Callable[..., Any], recorder: Recorder) -> Callable[..., Any]:
        return wrapped(step, self, recorder)

    def isolated(self, body: Callable[[Any], passes.Results]) -> IsolatedPass:
        return AnyBatchPass(body, self, weights=False)

    def loss_pass(self, loss: str | Callable[..., Any] | None, has_targets: bool) -> IsolatedPass:
        loss_of = passes.loss_function(BACKEND, self.networks[0], loss, has_targets)
        step = forward_and_backward(self.networks[0], loss_of)
        return AnyBatchPass(step, self, weights=True)

    def trace(self) -> Tracing:
        if not tf.executing_eagerly():
            raise RuntimeError("trace records eager code. Inside a tf.function, use tw.tap.")
        return super().trace()
