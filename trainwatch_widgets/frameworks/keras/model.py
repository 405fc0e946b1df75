"""Keras models, as the core sees them. Each back end that can see into a step extends this."""

import math
from collections.abc import Callable, Container, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple, NoReturn

import keras
import numpy as np

from ...protocols import adapters
from ...protocols.layout import Layout
from ...protocols.loop import LoopReport
from ...protocols.model import IsolatedPass, Objective, Shape, Tracing
from ...protocols.state import Variable
from ...protocols.tensors import Array, Tensors
from ...record.recorder import Recorder
from . import layers, objective, optimizers, passes
from .audit import KerasAuditable
from .backend import Backend
from .recording import Recording
from .stand_in import StandIn
from .tracing import EagerTracing


class Owned(NamedTuple):
    """A variable that the next step depends on."""

    variable: Any
    layer: str | None = None  # the layer that has it as a weight
    is_slot: bool = False  # it belongs to an optimizer


class KerasModel:
    """On its own it shows only the weights, and runs no pass."""

    backend: Backend = Backend()
    stand_in: type[StandIn] = StandIn
    recording_kind: type[Recording] | None = None

    def __init__(self, networks: Sequence[Any], given: Sequence[Any] | None = None) -> None:
        self.networks = networks
        self.optimizers: Sequence[Any] = optimizers.held_by(networks[0]) if given is None else given
        self.loop_report = LoopReport()  # what its steps have shown

    @property
    def name(self) -> str:
        return self.networks[0].name

    @property
    def tensors(self) -> Tensors:
        return self.backend.tensors

    @property
    def versions(self) -> Mapping[str, str]:
        return {"keras": keras.__version__}

    @property
    def is_built(self) -> bool:
        return all(network.built for network in self.networks)

    @property
    def trainable_parameters(self) -> int:
        return sum(math.prod(weight.shape) for weight in self.networks[0].trainable_weights)

    @property
    def accumulation(self) -> int:
        inner = optimizers.innermost(self.optimizers)
        return max((getattr(o, "gradient_accumulation_steps", 1) or 1 for o in inner), default=1)

    @property
    def input_shapes(self) -> Sequence[Shape]:
        network = self.networks[0]
        if inputs := getattr(network, "inputs", None):
            return [tuple(tensor.shape) for tensor in inputs]
        shape = (network.get_build_config() or {}).get("input_shape") if network.built else None
        is_one = isinstance(shape, list | tuple) and all(isinstance(n, int | None) for n in shape)
        return [tuple(shape)] if is_one and shape else []

    @property
    def output_names(self) -> Sequence[str]:
        return list(getattr(self.networks[0], "output_names", None) or [])

    @property
    def gives_logits(self) -> bool | None:
        loss = getattr(self.networks[0], "loss", None)
        if isinstance(loss, str) and "hinge" not in loss:
            return False
        return said if isinstance(said := getattr(loss, "from_logits", None), bool) else None

    @property
    def fixed_batch_size(self) -> int | None:
        for node in layers.walk(self.networks[:1]):
            if getattr(node.layer, "stateful", False) and getattr(node.layer, "states", None):
                return int(keras.tree.flatten(node.layer.states)[0].shape[0])
        return None

    @property
    def auditable(self) -> KerasAuditable:
        return KerasAuditable(self)

    def named_layers(self) -> Mapping[str, object]:
        return {n.name: n.layer for n in layers.walk(self.networks) if layers.is_listed(n)}

    def objective(self) -> Objective | None:
        return self._objective if self.is_built else objective.objective_of(self.networks[0])

    @cached_property
    def _objective(self) -> Objective | None:
        return objective.objective_of(self.networks[0])

    def stop(self) -> None:
        for network in self.networks:
            network.stop_training = True

    def set_learning_rate(self, rate: float) -> None:
        self.sync()
        inner = optimizers.innermost(self.optimizers)
        if len(inner) == 1 and isinstance(inner[0].learning_rate, keras.Variable):
            inner[0].learning_rate.assign(rate)

    def sync(self) -> None:
        """Bring Keras's variables up to date, on a back end that trains without them."""

    def logs_in(self, result: Any) -> Any:
        """The logs, out of what the train function returned."""
        return result

    @cached_property
    def overwritten(self) -> Container[int]:
        """The keys of variables, such as float8's scales, whose gradient is their next value."""
        weights = (weight for network in self.networks for weight in network.weights)
        return {self.backend.key(w) for w in weights if getattr(w, "overwrite_with_gradient", 0)}

    def owned(self) -> list[Owned]:
        # A metric may rightly be infinite, and no step depends on one.
        metrics = {id(v) for network in self.networks for v in network.metrics_variables}
        own = [v for network in self.networks for v in network.variables if id(v) not in metrics]
        owners = {id(v): n.name for n in layers.walk(self.networks) for v in n.weights.values()}
        slots = [Owned(v, is_slot=True) for one in self.optimizers for v in one.variables]
        return [*(Owned(variable, owners.get(id(variable))) for variable in own), *slots]

    def recording(self, **options: bool) -> Recording:
        return (self.recording_kind or _unsupported("Seeing into a model"))(**options)  # type: ignore[arg-type]

    def read(self, layout: Layout) -> dict[str, Array]:
        """A Layout's weights as they are now, in copies that no update will change."""
        return {w.name: np.array(keras.ops.convert_to_numpy(w.variable)) for w in layout.weights}

    def peek(self, variables: Sequence[Any]) -> list[Array]:
        """Their values, without a copy where that is possible. They are for reading at once."""
        return [np.array(keras.ops.convert_to_numpy(variable)) for variable in variables]

    def state(self) -> Sequence[Variable]:
        return ()

    def replay_of_fit(self) -> Callable[[], IsolatedPass] | None:
        return None

    def wrap(self, step: Callable[..., Any], recorder: Recorder) -> Callable[..., Any]:
        _unsupported("`wrap`")

    def forward_pass(self) -> IsolatedPass:
        return self.isolated(passes.forward(self.networks[0]))

    def isolated(self, body: Callable[[Any], passes.Results]) -> IsolatedPass:
        """A pass that runs this function of the inputs."""
        _unsupported("Running a model on a probe or a data set")

    def loss_pass(self, loss: str | Callable[..., Any] | None, has_targets: bool) -> IsolatedPass:
        _unsupported("inspect")

    def trace(self) -> Tracing:
        return EagerTracing(self.networks[0], self.recording(every_pass=True, weights=True))


def keras_model(networks: Sequence[Any], given: Sequence[Any] | None = None) -> KerasModel:
    """The model for Keras's current back end. `given` are its optimizers, if not its own."""
    for network in networks or [None]:
        require_keras_3(network)
    model = adapters.model_of(networks, given)
    assert isinstance(model, KerasModel)
    return model


def require_keras_3(network: Any) -> None:
    if not isinstance(network, keras.layers.Layer):
        adapters.refuse_native_jax(network)
        legacy = any(base.__module__.startswith("tf_keras") for base in type(network).__mro__)
        raise TypeError(
            "This model is from legacy tf_keras, and trainwatch needs Keras 3. Build it with "
            "`import keras`, and unset TF_USE_LEGACY_KERAS."
            if legacy
            else f"Expected a Keras 3 model or layer, got {type(network).__name__}."
        )


def _unsupported(what: str) -> NoReturn:
    raise ValueError(
        f"{what} needs Keras on TensorFlow, JAX or PyTorch, not on {keras.backend.backend()}."
    )
