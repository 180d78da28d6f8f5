"""``--multirun``: each run's share of the machine, and stopping and resuming a sweep's runs."""

import math
import multiprocessing
import os
import re
import shlex
import signal
import subprocess
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from trl_explore.envs import EnvError
from trl_explore.envs.processes import end_with_parent
from trl_explore.recipes.cli import search
from trl_explore.recipes.cli.arguments import parsed
from trl_explore.recipes.cli.sweep_folder import SweepRecord, left_to_do, run_name, swept_keys
from trl_explore.recipes.configs.shared.run import RunConfig
from trl_explore.runs import Interrupted, RunError, SettingError, progress, say
from trl_explore.runs.errors import request_stop, requested_stop, withdraw_stop
from trl_explore.runs.files import as_path
from trl_explore.runs.folder import is_run, read_config
from trl_explore.runs.resources import release_earlier_runs

# submitit's warning of pre-emption. A parallel sweep passes a stop on to its runs with it too.
_SAVE_AND_STOP = getattr(signal, "SIGUSR2", signal.SIGTERM)
_SIGNALS = (signal.SIGINT, signal.SIGTERM)
STOPPED = ".stopped"

Train = Callable[[Any], object]


class JobFailed(Exception):
    """One run of a sweep has given its message. Hydra raises this once the others have run.

    Its argument is the sweep's folder, if that can be resumed.
    """


class Job:
    """One run of a sweep, as Hydra's launcher calls it.

    Args:
        record: the sweep's command.
        finishing: the sweep's folder, if it is being resumed.
        overrides: the whole sweep's.
    """

    def __init__(self, record: SweepRecord, finishing: Path | None, overrides: list[str]) -> None:
        self.hydra = HydraConfig.get()
        sweeper = self.hydra.sweeper
        swept = swept_keys(overrides, sweeper)
        self.record = replace(record, swept=swept, is_search=search.is_search(sweeper))
        self._finishing, self.folder = finishing, finishing or Path(self.hydra.sweep.dir)

    def place(self, config: RunConfig, *, has_own_folder: bool) -> RunConfig | None:
        """Give the run its folder. Return None if a resumed sweep had already finished it."""
        hydra = self.hydra
        if not has_own_folder:
            if config.out is not None and self._finishing is None:  # A config file named it.
                self.folder = as_path(config.out)
            name = hydra.sweep.subdir
            if name == ".":
                name = run_name(hydra.job.num, hydra.overrides.task, self.record.swept)
            config.out = os.path.relpath(self.folder / str(name))
        self.record.write(self.folder)
        if self._finishing is None:
            return config
        return left_to_do(self.record.recipe, config, parsed(self.record.changes))

    def run(self, train: Train, make_config: Callable[[], RunConfig | None]) -> float | None:
        """Return its score, in a search. A failure is told, and lets the others go on."""
        hydra, config = self.hydra, None
        release_earlier_runs()
        try:
            with progress.labelled(f"[{hydra.job.num}] "):
                if (config := make_config()) is None:
                    say("It has finished already.")
                    return None
                summary = self._train(train, config)
                if not self.record.is_search:
                    return None
                return search.score_of(summary, config.eval.objective, hydra.sweeper)
        except (RunError, EnvError) as error:
            say(f"[{hydra.job.num}] {error}")
            has_begun = config is not None and is_run(as_path(str(config.out)))
            is_its_values = has_begun and not isinstance(error, Interrupted | SettingError)
            if self.record.is_search and is_its_values:
                return search.worst_score(hydra.sweeper)
            raise JobFailed("" if self.record.is_search else os.path.relpath(self.folder)) from None

    def _train(self, train: Train, config: RunConfig) -> Any:
        launcher = self.hydra.launcher["_target_"]
        if "submitit" in launcher:
            return _run_until_preempted(train, config)
        if "joblib" in launcher and config.threads is None:
            config.threads = 1
        try:
            return _run_unless_stopped(train, config, self.folder / STOPPED)
        except Exception as error:
            _drop_frames(error)
            raise


def _drop_frames(error: Exception) -> None:
    """Hydra keeps a run's error until the sweep ends, and its frames hold the run's buffers."""
    error.add_note("".join(traceback.format_exception(error)))
    error.__traceback__ = error.__cause__ = error.__context__ = None


def run_job(train: Train, make_config: Callable[[], RunConfig]) -> None:
    """Run one config of a sweep that keeps no record, and whose caller names the folders."""
    Job(SweepRecord("", [], os.getcwd()), None, []).run(train, make_config)


def runs_at_once(_root_: Any) -> int:
    """Return the cores, or the sweep's runs if they are fewer.

    A worker that never got a run would die of Ctrl-C, and joblib would then kill the rest.
    """
    from joblib import cpu_count

    hydra = _root_.hydra
    swept = [f"{key}={values}" for key, values in (hydra.sweeper.get("params") or {}).items()]
    try:
        overrides = OverridesParser.create().parse_overrides([*swept, *hydra.overrides.task])
        sizes = {
            x.key_or_group: len(list(x.sweep_iterator())) if x.is_sweep_override() else 1
            for x in overrides
        }
    except HydraException:  # A glob, or another sweeper's interval.
        return cpu_count()
    return min(cpu_count(), math.prod(sizes.values()))


@contextmanager
def stopping_together() -> Iterator[None]:
    """Around a whole sweep: on a signal, have its runs save, and wait for them."""

    def pass_on(number: int, frame: Any) -> None:
        workers = [x for x in multiprocessing.active_children() if x.name.startswith("Loky")]
        request_stop(number)
        if not workers:
            raise KeyboardInterrupt
        for worker in workers:
            with suppress(ProcessLookupError):
                os.kill(worker.pid or 0, _SAVE_AND_STOP)

    before = {number: signal.signal(number, pass_on) for number in _SIGNALS}
    try:
        with warnings.catch_warnings():
            # joblib replaces a worker whose memory has grown, which any compiled run's does.
            warnings.filterwarnings("ignore", "A worker stopped while some jobs")
            yield
    except Exception as error:
        if name := requested_stop():
            folder = str(error) if isinstance(error, JobFailed) else ""
            way_back = f" Finish it with resume={shlex.quote(folder)}" if folder else ""
            message = f"The sweep was stopped by {name}.{way_back}"
            raise Interrupted(message, signal.Signals[name]) from None
        # Optuna's grid raises an error of its own as it records that its last trial failed.
        if isinstance(error.__context__, JobFailed):
            raise error.__context__ from None
        raise
    finally:
        withdraw_stop()
        for number, handler in before.items():
            signal.signal(number, handler)


def _run_unless_stopped(train: Train, config: RunConfig, marker: Path) -> Any:
    """``marker`` tells the sweep's other workers, and any later ones, to begin no more runs."""
    if multiprocessing.parent_process() is not None:
        end_with_parent()  # Or a killed sweep's runs would go on, and keep their folders locked.
        for number in (*_SIGNALS, _SAVE_AND_STOP):  # For good: a worker must not die between runs.
            signal.signal(number, _note_first_ctrl_c if number == signal.SIGINT else request_stop)
    try:
        if requested_stop() or marker.exists():
            raise Interrupted("Not started.")
        return train(config)
    except (Interrupted, KeyboardInterrupt) as stop:
        request_stop(getattr(stop, "exit_status", 130) - 128)
        raise Interrupted(str(stop) or "Interrupted.") from None
    finally:
        if requested_stop():  # Also in a run's last moments: joblib may replace this worker.
            marker.touch()


def _note_first_ctrl_c(number: int, frame: Any) -> None:
    request_stop(number)
    signal.signal(number, signal.default_int_handler)


def _run_until_preempted(train: Train, config: RunConfig) -> Any:
    """Save before submitit requeues the job, and go on from there when the job comes back."""
    signal.signal(signal.SIGTERM, request_stop)  # Slurm's own warning, which submitit ignores.
    requeue: Any = signal.signal(_SAVE_AND_STOP, request_stop)
    try:
        return train(replace(config, resume=config.out) if _has_begun(config) else config)
    except Interrupted as stop:
        say(str(stop))
        is_sigterm = stop.exit_status == 128 + signal.SIGTERM
        if not _has_ended_the_job() if is_sigterm else requested_stop():
            requeue(_SAVE_AND_STOP, None)
        # With no result, since Slurm may requeue the job itself.
        sys.exit(stop.exit_status)


def _has_ended_the_job() -> bool:
    """Whether Slurm's SIGTERM came from ``scancel``, and was no warning of pre-emption."""
    command = ["scontrol", "show", "job", os.environ.get("SLURM_JOB_ID", "")]
    try:
        job = subprocess.run(command, capture_output=True, text=True, timeout=20).stdout
    except (OSError, subprocess.TimeoutExpired):
        return False
    is_ending = re.search(r"JobState=(CANCELLED|COMPLETING)", job) is not None
    return is_ending and re.search(r"\bPreemptTime=\d", job) is None


def _has_begun(config: RunConfig) -> bool:
    folder, places = as_path(str(config.out)), {"out": None, "resume": None}
    return is_run(folder) and read_config(folder)[1] | places == asdict(config) | places
