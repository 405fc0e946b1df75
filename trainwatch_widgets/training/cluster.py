"""TF_CONFIG: writing it for the workers of a Dask cluster, and reading it."""

import json
import os
import socket
from typing import Any
from urllib.parse import urlsplit

_EXAMPLE = '{"cluster": {"worker": ["a:2222", "b:2222"]}, "task": {"type": "worker", "index": 0}}'


def tf_configs(client: Any) -> dict[str, dict[str, Any]]:
    """Set TF_CONFIG in every worker process of a Dask `client`, and return each by address.

    Every task gets the host name or address that Dask knows its worker by, and a port that is free
    there. The first is the chief. Call it before the workers create their strategy.
    """
    if not callable(getattr(client, "run", None)):
        raise TypeError(f"`client` must be a dask.distributed.Client. Received: {client!r}")
    # Unlike `scheduler_info`, this lists every worker.
    addresses = sorted(client.nthreads())
    if not addresses:
        raise ValueError("The Dask cluster has no workers yet. Call client.wait_for_workers(n).")
    hosts = {address: _host(address) for address in addresses}
    ports: dict[str, int] = {}
    for address, host in hosts.items():
        taken = [port for other, port in ports.items() if hosts[other] == host]
        ports[address] = client.run(_free_port, host, taken, workers=[address])[address]
    tasks = [f"[{h}]:{ports[a]}" if ":" in h else f"{h}:{ports[a]}" for a, h in hosts.items()]
    configs = {
        address: {"cluster": {"worker": list(tasks)}, "task": {"type": "worker", "index": index}}
        for index, address in enumerate(addresses)
    }
    for address, config in configs.items():
        client.run(_install, json.dumps(config), workers=[address])
    return configs


def worker_count() -> int:
    """How many processes train, by TF_CONFIG: the workers and the chief. 1 if it is not set."""
    cluster, _ = _read()
    return max(len(cluster.get("chief", ())) + len(cluster.get("worker", ())), 1)


def is_chief() -> bool:
    """Whether this process is the one that writes files and prints."""
    cluster, task = _read()
    if not cluster or task.get("type") not in ("chief", "worker"):
        return True  # an evaluator answers to no one
    leader = "chief" if cluster.get("chief") else "worker"
    return task.get("type") == leader and int(task.get("index", 0)) == 0


def _read() -> tuple[dict[str, Any], dict[str, Any]]:
    text = os.environ.get("TF_CONFIG", "").strip() or "{}"
    try:
        config = json.loads(text)
        cluster, task = dict(config.get("cluster", {})), dict(config.get("task", {}))
        if all(isinstance(job, list | dict) for job in cluster.values()):
            return cluster, task
    except (AttributeError, TypeError, ValueError):
        pass
    raise ValueError(f"TF_CONFIG must be JSON such as {_EXAMPLE}. Received: {text!r}")


def _host(address: str) -> str:
    parts = urlsplit(address)
    if parts.scheme == "inproc" or not parts.hostname:
        raise ValueError(
            f"Each TensorFlow worker needs a process of its own, but {address!r} is not one that "
            "the network reaches. Start the cluster with processes=True."
        )
    return parts.hostname


def _free_port(host: str, taken: list[int]) -> int:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    while True:
        with socket.socket(family) as probe:
            probe.bind(("", 0))  # as TensorFlow's server will: on every interface
            port = probe.getsockname()[1]
        if port not in taken:
            return port


def _install(config: str) -> None:
    os.environ["TF_CONFIG"] = config
