"""``--multirun``: running a sweep's runs, scoring a search's trials, and stopping them all."""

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
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.plugins import Plugins
from hydra.errors import HydraException
from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf

from trl_explore.envs import EnvError
from trl_explore.envs.processes import end_with_parent
from trl_explore.recipes.cli.arguments import parsed
from trl_explore.recipes.cli.scripts import Recipe
from trl_explore.recipes.cli.sweep_folder import SweepRecord, left_to_do, run_name, swept_keys
from trl_explore.recipes.common import RunConfig
from trl_explore.runs import Interrupted, RunError, SettingError, progress, say
from trl_explore.runs.errors import request_stop, requested_stop, withdraw_stop
from trl_explore.runs.files import SWEEP_RECORD, as_path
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
        recipe: the script.
        record: the sweep's command.
        finishing: the sweep's folder, if it is being resumed.
        overrides: the whole sweep's, with those in its files.
    """

    def __init__(
        self, recipe: Recipe, record: SweepRecord, finishing: Path | None, overrides: list[str]
    ) -> None:
        self.recipe, self.hydra = recipe, HydraConfig.get()
        is_search = not self.hydra.sweeper["_target_"].endswith(".BasicSweeper")
        self.record = replace(record, swept=swept_keys(overrides), is_search=is_search)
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
            if hydra.sweep.subdir == "." and self._finishing is not None:
                name = next((x.name for x in self.folder.glob(f"{hydra.job.num}_*/")), name)
            config.out = os.path.relpath(self.folder / str(name))
        self.record.write(self.folder)
        if self._finishing is None:
            return config
        return left_to_do(self.recipe, config, parsed(self.record.changes))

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
                return _score_of(summary, config.eval.objective, hydra.sweeper)
        except (RunError, EnvError) as error:
            say(f"[{hydra.job.num}] {error}")
            has_begun = config is not None and is_run(as_path(str(config.out)))
            is_its_values = has_begun and not isinstance(error, Interrupted | SettingError)
            if self.record.is_search and is_its_values:
                return _worst_score(hydra.sweeper)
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


def _worst_score(sweeper: Any) -> float:
    """What a trial that diverged scores, so that the search goes on and avoids its values."""
    return math.inf if "minimize" in str(sweeper.get("direction")) else -math.inf


def _score_of(summary: Mapping[str, Any], key: str | None, sweeper: Any) -> float:
    key = key or ("probe_f1" if "probe_f1" in summary else "eval_return_mean")
    numbers = [name for name, x in summary.items() if x is None or type(x) in (int, float)]
    if key not in numbers:
        raise SettingError(
            f"eval.objective={key} is not a number in summary.json: choose from "
            f"{', '.join(numbers)}."
        )
    value = summary[key]
    return float(value) if value is not None and math.isfinite(value) else _worst_score(sweeper)


class TellTheBest(Callback):
    """The sweeper gives its result to Hydra's log, which is switched off."""

    def on_multirun_end(self, config: DictConfig, **kwargs: Any) -> None:
        path = Path(config.hydra.sweep.dir, "optimization_results.yaml")
        result: Any = OmegaConf.load(path) if path.exists() else {}
        if "best_value" in result and math.isfinite(result.best_value):
            values = " ".join(
                f"{key.removesuffix('.name')}={x}" for key, x in result.best_params.items()
            )
            say(f"The best trial scored {result.best_value:.4g}, with {values}. See {path}")
        elif "best_value" in result:
            say("No trial has a score.")


def is_of_a_sweep(override: str) -> bool:
    folder = as_path(str(parsed([override]).get("resume")))
    return bool(swept_keys([override])) or (folder / SWEEP_RECORD).is_file()


def prepare_hydra() -> None:
    """Have the launcher count the runs, and Optuna look for the highest return."""
    OmegaConf.register_new_resolver("runs_at_once", _runs_at_once, replace=True)
    Plugins.instance()  # Finding the plugins stores their defaults.
    with suppress(ImportError):
        from hydra_plugins.hydra_optuna_sweeper.config import Direction, OptunaSweeperConf

        node = OptunaSweeperConf(direction=Direction.maximize)
        ConfigStore.instance().store("optuna", node, "hydra/sweeper", provider="optuna_sweeper")


def _runs_at_once(_root_: Any) -> int:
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
        if fault := _fault_of_slurm(error):
            raise RunError(fault) from None
        raise
    finally:
        withdraw_stop()
        for number, handler in before.items():
            signal.signal(number, handler)


def _fault_of_slurm(error: Exception) -> str | None:
    """Put one of submitit's errors, which may hold a job's whole log, in one line."""
    if type(error).__name__ == "FailedJobError" and str(error).startswith("sbatch"):
        return f"Slurm refused the sweep: {' '.join(str(error).split())}"
    ended = re.search(r"with path (.*)/\.submitit/.*\s+has not .*state: ([A-Z_]+)", str(error))
    if type(error).__name__ != "UncompletedJobError" or ended is None:
        return None
    folder = os.path.relpath(ended[1])
    return (
        f"A job ended as {ended[2]}, and its log is in {folder}/.submitit. When the other jobs "
        f"have ended, finish the sweep with resume={shlex.quote(folder)}"
    )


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
    folder, places = (
        as_path(str(config.out)),
        dict.fromkeys(["out", "resume", "origin", "script", "code"]),
    )
    return is_run(folder) and read_config(folder)[1] | places == asdict(config) | places
