"""Prints the tables of docs/performance.md. Each job runs in a Jupyter kernel of its own, so that
widgets send real messages."""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

from jupyter_client.manager import run_kernel

# For each framework: its title, and its models.
STEADY = {
    "torch": ("PyTorch", ["mlp", "gpt", "resnet"]),
    "tensorflow": ("Keras on TensorFlow", ["mlp", "cnn"]),
    "jax": ("Keras on JAX", ["mlp", "cnn"]),
}
NAMES = {"mlp": "MLP", "gpt": "GPT-2", "resnet": "ResNet", "cnn": "CNN", "resnet50": "ResNet-50"}
COLUMNS = ["plain again", "norm", "default", "every=1", "wandb"]
# The Watch paces itself by `perf_counter`, so it has to go by the same clock as the benchmark.
_CPU_TIME = "import time; time.perf_counter = time.process_time"
_THREADS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


def in_kernel(module: str, calls: list[str], backend: str, cpu_time: bool) -> Iterator[Any]:
    """What each call of a function in the module returns."""
    printed: list[str] = []

    def listen(message: dict[str, Any]) -> None:
        content = message["content"]
        if message["msg_type"] == "error":
            sys.exit("\n".join(content["traceback"]))
        if content.get("name") == "stdout":
            printed.append(content["text"])

    # A framework chooses its own threads, but those that spin would count as processor time.
    env = {name: value for name, value in os.environ.items() if name not in _THREADS}
    env |= dict.fromkeys(_THREADS if cpu_time else (), "1") | {"KERAS_BACKEND": backend}
    with run_kernel(stderr=subprocess.DEVNULL, env=env) as client:
        client.execute_interactive(_CPU_TIME if cpu_time else "", output_hook=listen)
        for call in calls:
            code = f"import json; from benchmarks.overhead import {module}\n"
            code += f"print(json.dumps({module}.{call}))"
            client.execute_interactive(code, output_hook=listen)
            yield json.loads("".join(printed).splitlines()[-1])


def row(*cells: str) -> None:
    print("| " + " | ".join(cells) + " |", flush=True)


def header(*cells: str) -> None:
    row(*cells)
    print("|---" * len(cells) + "|")


def steady(args: argparse.Namespace) -> None:
    header(
        *(
            "Model",
            "Plain step",
            "Plain again",
            "Loss and norm only",
            "Default",
            "`every=1`",
            "W&B",
        ),
        *("Default: seconds between frames", "Default: `run.overhead`"),
    )
    for framework in args.frameworks:
        title, models = STEADY[framework]
        models = [name for name in models if name in (args.models or models)]
        module = "on_torch" if framework == "torch" else "on_keras"
        calls = [f"measure({name!r}, {args.seconds})" for name in models]
        found = in_kernel(module, calls, framework, args.cpu_time)
        for one, name in zip(found, models, strict=True):
            ratios = [f"{one[arm]:.2f}" if arm in one else "" for arm in COLUMNS]
            gaps = "{:.1f}, at most {:.1f}".format(*one["gaps"])
            step = f"{1000 * one['step']:.1f} ms"
            row(f"{title}: {NAMES[name]}", step, *ratios, gaps, f"{one['reported']:.1%}")


def start_up(args: argparse.Namespace) -> None:
    header("Model", "Six steps of plain Keras", "Added by a Watch")
    for name in [n for n in args.models or ["resnet50"] if n in ("mlp", "cnn", "resnet50")]:
        calls = ([f"measure({name!r}, {is_watched})"] for is_watched in (False, True))
        (plain,), (watched,) = (
            in_kernel("start_up", c, "tensorflow", args.cpu_time) for c in calls
        )
        added = watched - plain
        row(NAMES[name], f"{plain:.1f} s", f"{added:.1f} s ({added / plain:.0%})")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.overhead", description=__doc__)
    parts = ["all", "steady", "start-up", "memory", "frame-cost"]
    parser.add_argument("what", nargs="?", choices=parts, default="all", help="all: the first two")
    parser.add_argument("--frameworks", nargs="+", choices=STEADY, default=[*STEADY])
    parser.add_argument("--models", nargs="+", choices=NAMES)
    parser.add_argument("--seconds", type=float, default=3, help="of plain training, in each row")
    parser.add_argument("--cpu-time", action="store_true", help="for a machine that is not quiet")
    args = parser.parse_args()
    if args.what in ("all", "steady"):
        steady(args)
    if args.what in ("all", "start-up"):
        print()
        start_up(args)
    if args.what in ("memory", "frame-cost"):
        call = f"{args.what.replace('-', '_')}()"
        print(*in_kernel("long_run", [call], "tensorflow", args.cpu_time))


if __name__ == "__main__":
    main()
