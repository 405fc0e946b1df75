"""Which modules are tapped and which parameters are hooked: as few as each step needs."""

from collections.abc import Callable, Iterable

import torch

from ..capture.maker import is_sharded
from ..capture.taps import Call, Listener, Taps
from ..capture.weights import GradientHooks
from ..model import TorchModel
from ..structure.tree import Node, Walk
from ..tensors import TENSORS


class Reach:
    """An unsampled step needs only the modules that the loop itself calls, usually one.

    Until those are known, and whenever a step gets past them, all are followed, as on a sampled
    step.
    """

    def __init__(
        self,
        model: TorchModel,
        listener: Listener,
        on_gradient: Callable[[torch.Tensor, torch.Tensor], None],
        sees_calls: bool,
    ) -> None:
        """Without `sees_calls` no module is tapped, since all are called from compiled code."""
        self._sees_calls = sees_calls
        self.nodes: list[Node] = []
        self.outermost: list[Node] = []  # the networks, and the modules that the loop calls
        self.is_on = self.is_on_host = self.is_sharded = self.is_flattened = False
        self._model, self._taps, self._hooks = model, Taps(listener), GradientHooks(on_gradient)
        self._called: set[int] = set()
        self._opaque: set[int] = set()
        self._walk: Walk | None = None
        self._is_wide = False

    def begin(self) -> None:
        self.is_on = True
        self.widen()
        self.hook_weights()

    def end(self) -> None:
        self.is_on = self._is_wide = False
        self._taps.follow(())
        self._hooks.detach()

    def widen(self) -> None:
        """Follow all modules that the model has now, but for those inside compiled ones."""
        self._is_wide, walk = True, self._walk
        if walk is None or not walk.is_current:
            walk = Walk(self._model.by_name)
        nodes = walk.nodes
        weights = [(node, p) for node in nodes for p in node.parameters.values()]
        # Inside `functional_call`, the modules hold other tensors in place of their weights.
        if walk is not self._walk and (
            not self.nodes or all(isinstance(p, torch.nn.Parameter) for _, p in weights)
        ):
            self._walk, self.nodes = walk, nodes
        # The loop may move the model to a device after the Watch is made.
        self.is_on_host = not any(TENSORS.is_on_device(p) for _, p in weights)
        self.is_sharded = any(is_sharded(*pair) for pair in weights)
        self.is_flattened = any(node.is_flattened for node in nodes)
        self._list_outermost()
        self._follow_all()

    def hook_weights(self) -> None:
        self._hooks.attach(self.nodes)

    def end_step(self, is_lost: bool) -> None:
        """`is_lost`: no gradient came back through a call that we saw."""
        if is_lost and not self._is_wide:
            self.begin()
        elif self._is_wide and not is_lost:
            self._follow(node for node in self.nodes if id(node.module) in self._called)
            self._hooks.detach()
            self._is_wide = False

    def seen(self, call: Call) -> Call:
        """Leave a compiled module's inside alone, from before it is first compiled."""
        key = id(call.node.module)
        if call.is_opaque and key not in self._opaque:
            self._opaque.add(key)
            if self._is_wide:
                self._follow_all()
        return call._replace(is_opaque=True) if key in self._opaque else call

    def called(self, node: Node) -> None:
        """The loop has called this module itself."""
        if id(node.module) not in self._called:
            self._called.add(id(node.module))
            self._list_outermost()

    def _list_outermost(self) -> None:
        self.outermost = [n for n in self.nodes if not n.parent or id(n.module) in self._called]

    def _follow_all(self) -> None:
        hidden: set[Node] = set()
        for node in self.nodes if self._opaque else ():
            parent = node.parent
            if parent and (parent in hidden or id(parent.module) in self._opaque):
                hidden.add(node)
        self._follow(node for node in self.nodes if node not in hidden)

    def _follow(self, nodes: Iterable[Node]) -> None:
        self._taps.follow(nodes if self._sees_calls else ())
