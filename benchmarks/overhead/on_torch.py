"""A hand-written PyTorch loop on random data, with W&B's `watch` as the peer if it is installed."""

import itertools
import os
import tempfile
from importlib.util import find_spec
from typing import Any

import torch
import transformers
from torch import nn

import trainwatch_widgets as tw
from trainwatch_widgets.frameworks.torch.loop import backward_tap
from trainwatch_widgets.frameworks.torch.loop.optimizers import gradient_norm

from . import steady

_BATCHES = 32


def build(name: str) -> tuple[nn.Module, torch.Tensor, torch.Tensor]:
    """A model, and its batches of inputs and of targets."""
    torch.manual_seed(0)
    if name == "mlp":
        stack = [one for n in [784, *[256] * 5] for one in (nn.Linear(n, 256), nn.ReLU())]
        model = nn.Sequential(*stack, nn.Linear(256, 10))
        return model, torch.randn(_BATCHES, 64, 784), torch.randint(10, (_BATCHES, 64))
    if name == "gpt":
        sizes = {"vocab_size": 1000, "n_positions": 64, "n_embd": 128, "n_head": 4, "n_layer": 4}
        gpt = transformers.GPT2Config(**sizes, use_cache=False, bos_token_id=0, eos_token_id=0)
        tokens = torch.randint(1000, (_BATCHES, 8, 65))
        return transformers.GPT2LMHeadModel(gpt), tokens[..., :-1].clone(), tokens[..., 1:].clone()
    sizes = {"embedding_size": 16, "hidden_sizes": [16, 32, 64], "depths": [2, 2, 2]}
    config = transformers.ResNetConfig(**sizes, layer_type="basic", num_labels=10)
    images, labels = torch.randn(_BATCHES, 32, 3, 64, 64), torch.randint(10, (_BATCHES, 32))
    return transformers.ResNetForImageClassification(config), images, labels


class Job:
    def __init__(self, name: str, arm: str, peer: Any) -> None:
        self._model, x, y = build(name)
        self._batches = itertools.cycle(zip(x, y, strict=True))
        # Slow enough that it never memorises its batches, which would make gradients vanish.
        self._optimizer = torch.optim.AdamW(self._model.parameters(), 1e-5)
        self.watch, self._peer = None, peer if arm == "wandb" else None
        # The least that any logger of each step's loss and gradient norm has to do.
        self._log: list[object] | None = [] if arm == "norm" else None
        self._weights = [*self._model.parameters()]
        if arm in steady.OPTIONS:
            self.watch = tw.TorchWatch(self._model, self._optimizer, **steady.OPTIONS[arm])
        if self._peer:
            self._peer.watch(self._model, log="all", log_freq=1)
        self._listen(False)

    def _listen(self, is_on: bool) -> None:
        """A Watch hears of every `backward` in its process, which would slow the other arms."""
        if self.watch:
            (backward_tap.listen if is_on else backward_tap.stop_listening)(
                self.watch._loop._passes
            )

    def train(self, steps: int) -> None:
        self._listen(True)
        for x, y in itertools.islice(self._batches, steps):
            output = self._model(x)
            logits = getattr(output, "logits", output)
            loss = nn.functional.cross_entropy(logits.flatten(0, -2), y.flatten())
            loss.backward()
            if self._log is not None:
                self._log.append((loss.item(), gradient_norm(self._weights)))
            self._optimizer.step()
            self._optimizer.zero_grad()
            if self.watch:
                self.watch.step(loss)
            if self._peer:
                self._peer.log({"loss": loss.item()})
        self._listen(False)


def measure(name: str, seconds: float) -> dict[str, object]:
    seconds *= 3 if name == "gpt" else 1  # to see several gaps between its frames
    if not find_spec("wandb"):
        return steady.compare(lambda arm: Job(name, arm, None), ["norm", "every=1"], seconds)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        # It must send nothing anywhere, and leave nothing behind.
        os.environ |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
        os.environ |= {f"WANDB_{kind}_DIR": folder for kind in ("CACHE", "CONFIG", "DATA")}
        import wandb

        quiet = wandb.Settings(
            silent=True, console="off", x_disable_stats=True, x_disable_meta=True
        )
        with wandb.init(mode="offline", dir=folder, settings=quiet) as peer:
            return steady.compare(
                lambda arm: Job(name, arm, peer), ["norm", "every=1", "wandb"], seconds
            )
