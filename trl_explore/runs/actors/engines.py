"""Starting, calling and killing one actor, through TorchRL's multi-process or Ray collector.

Each actor has a collector to itself, since TorchRL's stop all of their workers when one dies.
"""

import multiprocessing
import signal
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from multiprocessing import resource_tracker
from typing import Any

import torch
from torchrl.collectors import MultiSyncCollector

from trl_explore.envs.processes import end_with_parent
from trl_explore.runs.actors.ray_session import ray_session, require_ray
from trl_explore.runs.actors.worker import ActorCollector, Assignment
from trl_explore.runs.resources import family_of, kill_all

_LEARNERS_SIGNALS = (signal.SIGINT, signal.SIGTERM)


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
    """Actors are Ray's, with one CPU each. Without an ``address`` a private Ray is started."""

    def __init__(self, address: str | None = None) -> None:
        require_ray()
        self.address = address

    def session(self, actors: int) -> AbstractContextManager:
        # Weights go with each request, and not through one of TorchRL's schemes.
        warnings.filterwarnings("ignore", "The policy is not an nn.Module")
        return ray_session(self.address, actors)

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
