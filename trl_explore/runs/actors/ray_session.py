"""Joining a Ray cluster, or starting a private Ray. This file holds our uses of Ray's internals."""

import importlib.util
import os
import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from unittest import mock

import psutil

from trl_explore.runs.errors import RunError, SettingError
from trl_explore.runs.resources import family_of, kill_all

TESTED_RAY = ("2.61",)  # The `ray` extra allows just these.

_LOOPBACK = "127.0.0.1"
_PRIVATE = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On Linux too, this keeps Ray on the loopback.
}


def require_ray() -> None:
    if importlib.util.find_spec("ray") is None:
        raise SettingError(
            f"collector=ray needs the ray extra: run `pip install 'ray=={TESTED_RAY[-1]}.*'`."
        )


@contextmanager
def ray_session(address: str | None, cpus: int) -> Iterator[None]:
    """Connect to Ray for the time being. A connection that the caller has made is left alone."""
    import ray

    if ray.is_initialized():
        yield
        return
    started: list[psutil.Process] = []
    earlier = set(psutil.Process().children(recursive=True))
    try:
        with _own_sigterm_kept():
            _start_private(cpus) if address is None else _join(address)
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


def _join(address: str) -> None:
    import ray

    try:
        if address != "auto":  # Ray itself would keep trying for many minutes.
            host, _, port = address.removeprefix("ray://").rpartition(":")
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
        ray.init(address, logging_level="error")
    except (OSError, ValueError, OverflowError, RuntimeError) as error:
        raise RunError(
            f"collector.address={address} is not a Ray cluster that can be joined ({error}): give "
            "its head's host:port, or auto on one of its nodes."
        ) from error


@contextmanager
def _own_sigterm_kept() -> Iterator[None]:
    """Ray makes SIGTERM exit at once, which would lose the run's last checkpoint."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)
