"""Starting, calling and killing one actor, through TorchRL's multi-process or Ray collector.

Each actor has a collector to itself, since TorchRL's stop all of their workers when one dies.
This file holds our uses of Ray's internals.
"""

import importlib.util
import multiprocessing
import os
import signal
import socket
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from multiprocessing import resource_tracker
from typing import Any
from unittest import mock

import psutil
import torch
from torchrl.collectors import MultiSyncCollector

from trl_explore.envs.processes import end_with_parent
from trl_explore.runs.actors.worker import ActorCollector, Assignment
from trl_explore.runs.errors import RunError, SettingError
from trl_explore.runs.resources import family_of, kill_all

_LEARNERS_SIGNALS = (signal.SIGINT, signal.SIGTERM)

TESTED_RAY = ("2.61",)  # The `ray` extra allows just these.

_LOOPBACK = "127.0.0.1"
_PRIVATE = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On Linux too, this keeps Ray on the loopback.
}


class Engine:
    """How actors are run. ``kill`` may be called from another thread, even during ``start``."""

    def session(self, actors: int) -> AbstractContextManager:
        """Hold what all the actors need. It is entered on the main thread."""
        raise NotImplementedError

    def blank(self) -> Any:
        """Return a collector that is not yet started, so that a start that hangs can be killed."""
        raise NotImplementedError

    def start(self, collector: Any, assignment: Assignment) -> None:
        raise NotImplementedError

    def kill(self, collector: Any) -> None:
        raise NotImplementedError

    def share(self, weights: bytes) -> Any:
        """Return what to pass to each actor, for it to receive ``weights``."""
        return weights


class ProcessEngine(Engine):
    """Actors are child processes. If the learner is killed, so are they."""

    @contextmanager
    def session(self, actors: int) -> Iterator[None]:
        if hasattr(signal, "pthread_sigmask"):
            resource_tracker.ensure_running()  # Its start would undo the mask below.
        if multiprocessing.get_start_method(allow_none=True) == "loky":
            # A sweep's worker has joblib's method, which cannot pass TorchRL's shared memory on.
            multiprocessing.set_start_method("spawn", force=True)
        self._threads = torch.get_num_threads()
        yield

    def blank(self) -> Any:
        return MultiSyncCollector.__new__(MultiSyncCollector)

    def start(self, collector: Any, assignment: Assignment) -> None:
        if hasattr(signal, "pthread_sigmask"):
            # The child inherits this. Ctrl-C reaches it too, and the learner must end its turn.
            signal.pthread_sigmask(signal.SIG_BLOCK, _LEARNERS_SIGNALS)
        collector.__init__(
            [assignment],
            frames_per_batch=1,
            collector_class=_UnwrappingCollector,
            num_threads=self._threads,  # Or it would take one of the learner's.
            auto_register_policy_transforms=False,
        )

    def kill(self, collector: Any) -> None:
        for process in getattr(collector, "procs", ()):
            with suppress(ValueError):  # It is closed already.
                if process.is_alive():
                    kill_all(family_of(process.pid))
                process.join()


class _UnwrappingCollector(ActorCollector):
    def __init__(self, wrapped: Any, **_: Any) -> None:
        if hasattr(signal, "pthread_sigmask"):
            # An env's own processes would inherit the mask, but not a handler.
            for number in _LEARNERS_SIGNALS:
                signal.signal(number, lambda *_: None)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, _LEARNERS_SIGNALS)
        end_with_parent()
        super().__init__(wrapped.fn)


class RayEngine(Engine):
    """Actors are Ray's, with one CPU each. Without an ``address`` a private Ray is started.

    ``code`` are the modules' files and the packages' folders to send to a cluster's other hosts.
    """

    def __init__(self, address: str | None = None, code: Sequence[str] = ()) -> None:
        if importlib.util.find_spec("ray") is None:
            raise SettingError(
                f"collector=ray needs the ray extra: run `pip install 'ray=={TESTED_RAY[-1]}.*'`."
            )
        self.address, self.code = address, code

    def session(self, actors: int) -> AbstractContextManager:
        # Weights go with each request, and not through one of TorchRL's schemes.
        warnings.filterwarnings("ignore", "The policy is not an nn.Module")
        return ray_session(self.address, actors, self.code)

    def blank(self) -> Any:
        from torchrl.collectors.distributed import RayCollector

        return RayCollector.__new__(RayCollector)

    def start(self, collector: Any, assignment: Assignment) -> None:
        collector.__init__(
            [assignment],
            frames_per_batch=1,
            collector_class=ActorCollector,
            remote_configs={"num_cpus": 1, "num_gpus": 0},
            weight_sync_schemes={},
        )

    def kill(self, collector: Any) -> None:
        import ray

        # A start waits for its actor, and for ever where the cluster has no CPU for it.
        for actor in list(getattr(collector, "_remote_collectors", ())):
            ray.kill(actor)
        if hasattr(collector, "_weight_sync_initialized"):  # Its start has got far enough.
            collector.shutdown()

    def share(self, weights: bytes) -> Any:
        import ray

        return ray.put(weights)  # Each node fetches it once.


@contextmanager
def ray_session(address: str | None, cpus: int, code: Sequence[str] = ()) -> Iterator[None]:
    """Connect to Ray for the time being. A connection that the caller has made is left alone."""
    import ray

    if ray.is_initialized():
        yield
        return
    started: list[psutil.Process] = []
    earlier = set(psutil.Process().children(recursive=True))
    try:
        with _own_sigterm_kept():
            _start_private(cpus) if address is None else _join(address, code)
        started = [x for x in psutil.Process().children() if x not in earlier]
        yield
    finally:
        # Ray's agents are the raylet's children, and would outlive it for some seconds.
        started = [x for process in started for x in family_of(process.pid)]
        ray.shutdown()
        kill_all(started)


def _start_private(cpus: int) -> None:
    import ray

    if ".".join(ray.__version__.split(".")[:2]) not in TESTED_RAY:
        # `ray.init` alone would listen on every interface, and so is no substitute.
        raise RunError(
            f"collector=ray can start a private Ray {' or '.join(TESTED_RAY)}, but this is Ray "
            f"{ray.__version__}. Install that version, or run `ray start --head` yourself and set "
            "collector.address=auto."
        )
    from ray._private import node, ray_constants

    # Even with the dashboard and usage reports off, Ray starts the dashboard's process, which asks
    # the cloud providers' metadata addresses where it is running.
    with (
        mock.patch.dict(os.environ, _PRIVATE),
        mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
        mock.patch.object(node.Node, "start_api_server"),
    ):
        ray.init(
            "local",
            num_cpus=cpus,
            num_gpus=0,
            include_dashboard=False,
            logging_level="error",
            _node_ip_address=_LOOPBACK,
        )


def _join(address: str, code: Sequence[str]) -> None:
    import ray

    try:
        if address != "auto":  # Ray itself would keep trying for many minutes.
            host, _, port = address.removeprefix("ray://").rpartition(":")
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
        options: dict[str, Any] = {"runtime_env": {"py_modules": list(code) or None}}
        if not address.startswith("ray://"):
            # Ray guesses this from the route to the internet, and a wrong guess hangs every actor.
            options["_node_ip_address"] = _own_node(address)
        ray.init(address, logging_level="error", **options)
    except ray.exceptions.AuthenticationError as error:  # Ray's message says where the token goes.
        raise RunError(f"collector.address={address} refused this machine. {error}") from error
    except (OSError, ValueError, OverflowError, RuntimeError) as error:
        raise RunError(
            f"collector.address={address} is not a Ray cluster that can be joined ({error}): give "
            "its head's host:port, or auto on one of its nodes."
        ) from error


def _own_node(address: str) -> str:
    """Return the address of this machine's raylet. Ray would look for one for a minute."""
    ours = [x.address for group in psutil.net_if_addrs().values() for x in group]
    raylets = [x for x in psutil.process_iter(["name", "cmdline"]) if x.info["name"] == "raylet"]
    for raylet in raylets:
        for own in ours:
            if f"--node_ip_address={own}" in (raylet.info["cmdline"] or ()):
                return own
    head = "HEAD:6379" if address == "auto" else address
    raise RunError(
        f"collector.address={address} can be joined only from one of its nodes, and this machine "
        f"is none: first run `ray start --address={head} --num-cpus=0` here."
    )


@contextmanager
def _own_sigterm_kept() -> Iterator[None]:
    """Ray makes SIGTERM exit at once, which would lose the run's last checkpoint."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)
