"""What capture needs to know of a module. It is worked out once, and serves for all its calls."""

from dataclasses import dataclass
from weakref import WeakKeyDictionary

from ....protocols import routers
from ..structure import roles
from ..structure.roles import Activation
from ..structure.tree import Node
from .attention import PaddingReader, padding_reader


@dataclass(frozen=True, slots=True)
class ModulePlan:
    is_listed: bool
    activation: Activation | None
    channels_first: bool | None
    may_end_in_function: bool  # its own code may apply an activation function last
    may_hold_layers: bool  # a function inside it counts as a layer
    is_named_by_place: bool  # it may follow several layers, as one ReLU module often does
    experts: int | None  # that it routes to
    padding: PaddingReader | None


_plans: WeakKeyDictionary[Node, ModulePlan] = WeakKeyDictionary()


def plan_for(node: Node) -> ModulePlan:
    if (plan := _plans.get(node)) is None:
        module, activation = node.module, roles.activation_of(node.module)
        is_own_code = not roles.is_built_in(module) or not node.is_leaf
        # Inside a leaf with no weights, a function is a part of its formula, as GELU's tanh is.
        is_formula = node.is_leaf and not node.parameters
        plan = _plans[node] = ModulePlan(
            node.is_listed,
            activation,
            roles.has_channels_first(module),
            may_end_in_function=is_own_code and node.is_listed and not activation,
            may_hold_layers=is_own_code and not is_formula,
            is_named_by_place=is_formula,
            experts=roles.router_settings(node).get(routers.EXPERTS),
            padding=padding_reader(module),
        )
    return plan
