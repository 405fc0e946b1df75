"""Notes which experts a router picks for each token.

Its scores do not tell, since the model may add noise or a bias to them. The picks are what the
experts are called with, or else what the router returns, or else what `topk` left in the graph.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from .. import nests, private
from ..structure.tree import Node

_SAVED_PICKS = {"TopkBackward0": "indices", "MaxBackward0": "indices", "GatherBackward0": "index"}


@dataclass(eq=False)
class Picks:
    """The experts that one call of a router picked."""

    router: Node
    experts: int
    mask: torch.Tensor | None  # false on padding
    chosen: torch.Tensor | None = None  # (tokens, k); -1 on padding
    has_returned: bool = False

    def enter(self, node: Node, given: Sequence[torch.Tensor]) -> None:
        if node.parent is self.router.parent and node.name.rpartition("/")[2] == "experts":
            self._take(given)

    def leave(self, node: Node, output: object) -> None:
        if node is self.router:
            self.has_returned = True
            self._take(nests.tensors_in(output))

    def walked(self, node: Any, sources: Sequence[str]) -> None:
        """For each of autograd's nodes, with the layers that feed it."""
        if self.chosen is not None or (saved := _SAVED_PICKS.get(node.name())) is None:
            return
        name = self.router.name
        is_fed = any(one == name or one.startswith((f"{name}/", f"{name}.")) for one in sources)
        if (is_fed or not self.has_returned) and (found := private.saved(node, saved)) is not None:
            self._take([found.reshape(-1, 1) if node.name() == "MaxBackward0" else found])

    def _take(self, tensors: Sequence[torch.Tensor]) -> None:
        for x in tensors:
            if x.dtype not in (torch.int32, torch.int64) or x.ndim < 2 or not x.numel():
                continue
            if x.shape[-1] < self.experts:
                self.chosen = x.reshape(-1, x.shape[-1]).clone()
                if self.mask is not None and self.mask.numel() == len(self.chosen):
                    self.chosen.masked_fill_(~self.mask.to(x.device).reshape(-1, 1), -1)
                return
