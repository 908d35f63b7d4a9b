"""Workers on a Ray cluster. This is the only code that needs Ray."""

import contextlib
import logging
import os
import signal
import socket
import warnings
from collections.abc import Collection
from importlib.metadata import version
from typing import Any
from urllib.parse import urlsplit

from autotune.errors import InputError
from autotune.guard.guarded import boot_id
from autotune.runner.workers.agent import Agent, Report
from autotune.runner.workers.remote import SILENCE_S, RemoteWorker, Unreachable

_PLACING_S = 60
# Ray would otherwise kill an exiting actor's watchdog, which must live to end a container.
_ACTOR_ENV = {"RAY_kill_child_processes_on_worker_exit": "false"}


class _Actor(Agent):
    def hello(self, folder: str) -> tuple[str, str, str, str, list[str]]:
        import ray

        with contextlib.suppress(OSError):
            os.chdir(folder)
        node = ray.get_runtime_context().get_node_id()
        return version("autotune"), node, socket.gethostname(), boot_id(), [str(each) for each in ray.get_gpu_ids()]


class RayWorker(RemoteWorker):
    def __init__(self, ray: Any, actor: Any, node: str, host: str, booted: str, gpus: list[str]) -> None:
        devices = ",".join(gpus) or None
        super().__init__(f"{host} (node {node[:6]}{f', GPU {devices}' if devices else ''})", devices)
        self._ray, self._actor, self.node = ray, actor, node
        self.host, self.boot_id = host, booted

    def _ask(self, method: str, *args: Any) -> Report:
        try:
            report: Report = self._ray.get(getattr(self._actor, method).remote(*args), timeout=SILENCE_S)
        except self._ray.exceptions.RayError:
            raise Unreachable from None
        return report

    def _dismiss(self) -> None:
        with contextlib.suppress(self._ray.exceptions.RayError):
            self._ray.kill(self._actor)


class Cluster:
    def __init__(self, address: str, gpus_each: int) -> None:
        self._gpus_each = gpus_each
        _knock(address)
        os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
        try:
            import ray
        except ImportError:
            raise InputError(
                "--ray needs Ray, which is not installed.", "In autotune's clone, run: uv tool install '.[ray]'"
            ) from None
        self._ray: Any = ray
        handler = signal.getsignal(signal.SIGTERM)
        self._ours = not ray.is_initialized()
        try:
            with warnings.catch_warnings(action="ignore"):
                if self._ours:
                    ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
        except Exception as error:
            raise InputError(
                f"Cannot join the Ray cluster at {address}: {_last_line(error)}",
                "Run autotune on one of its nodes, with the same Python, Ray and token, and give the head's HOST:PORT.",
            ) from None
        if signal.getsignal(signal.SIGTERM) != handler:
            signal.signal(signal.SIGTERM, handler)

    def workers(self, held: Collection[RayWorker] = ()) -> tuple[list[RayWorker], list[str]]:
        """A worker for each set of free GPUs, and why any could not be had. Without GPUs, one for each node."""
        ray = self._ray
        nodes = [node for node in ray.nodes() if node["Alive"]]
        if any(node["Resources"].get("GPU") for node in nodes):
            most = sum(int(node["Resources"].get("GPU", 0)) // self._gpus_each for node in nodes) - len(held)
            free = min(most, int(ray.available_resources().get("GPU", 0)) // self._gpus_each)
            wishes = [{"num_gpus": self._gpus_each, "scheduling_strategy": "SPREAD"}] * free
        else:
            pinned = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy
            idle = {node["NodeID"] for node in nodes if node["Resources"].get("CPU")} - {worker.node for worker in held}
            wishes = [{"scheduling_strategy": pinned(node, soft=False)} for node in sorted(idle)]
        kind = ray.remote(num_cpus=0, runtime_env={"env_vars": _ACTOR_ENV})(_Actor)
        actors = [kind.options(**wish).remote() for wish in wishes]
        greetings = [actor.hello.remote(os.getcwd()) for actor in actors]  # noqa: PTH109 (text, for any host)
        if greetings:
            ray.wait(greetings, num_returns=len(greetings), timeout=_PLACING_S)
        workers, problems = [], []
        for actor, greeting in zip(actors, greetings, strict=True):
            try:
                theirs, *where = ray.get(greeting, timeout=1)
                if theirs == version("autotune"):
                    workers.append(RayWorker(ray, actor, *where))
                    continue
                problems.append(f"{where[1]} has autotune {theirs}, and this is {version('autotune')}.")
            except ray.exceptions.GetTimeoutError:
                problems.append(f"Ray found no room for a launch in {_PLACING_S} s.")
            except ray.exceptions.RayError as error:
                problems.append(f"autotune did not start on a node: {_last_line(error)}")
            ray.kill(actor)
        return workers, problems

    def leave(self) -> None:
        if self._ours:
            self._ray.shutdown()


def _knock(address: str) -> None:
    """Ray itself tries a wrong address for many minutes."""
    if address == "auto":
        return
    try:
        parts = urlsplit(f"//{address}")
        if "/" in address or not parts.hostname or not parts.port:
            raise ValueError
        socket.create_connection((parts.hostname, parts.port), timeout=10).close()
    except ValueError:
        raise InputError("--ray is not the address of a Ray head.", "Write HOST:PORT, or `auto`.") from None
    except OSError as error:
        raise InputError(
            f"Nothing answers at {address}: {error.strerror or 'it timed out'}.",
            "Start Ray with `ray start --head`, and give --ray the address that it prints.",
        ) from None


def _last_line(error: Exception) -> str:
    return str(error).strip().rpartition("\n")[2][:300]
