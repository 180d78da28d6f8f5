"""A training loop's counters, reports and checkpoints."""

import errno
import os
import shlex
import signal
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from tensordict import TensorDictBase
from torch import Tensor, nn
from torchrl.checkpoint import StopOnSignal
from torchrl.collectors import Collector

from trl_explore.envs import EnvError
from trl_explore.envs.notes import start_notebook
from trl_explore.runs import folder
from trl_explore.runs.actors.pool import ActorPool
from trl_explore.runs.agent import Agent
from trl_explore.runs.checkpoints import Checkpoints, Stateful
from trl_explore.runs.compile.accelerator import Accelerator, Step
from trl_explore.runs.episodes import evaluate
from trl_explore.runs.errors import (
    ActorsFailed,
    Interrupted,
    RunError,
    requested_stop,
)
from trl_explore.runs.files import as_path, writing
from trl_explore.runs.measures.base import Measure, Measures, Report
from trl_explore.runs.metrics import Clock, Divergence, Metrics, Row, append_last_row, write_rows
from trl_explore.runs.plots import save_curves, save_episode
from trl_explore.runs.progress import Logger, Progress, say
from trl_explore.runs.resuming import restore
from trl_explore.runs.states import CollectorState, RandomState, TensorState
from trl_explore.runs.summary import write_summary
from trl_explore.runs.weights import save_weights

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@dataclass(frozen=True)
class RunOptions:
    """What a :class:`Run` needs to know. Each is the recipes' key of the same name."""

    total_frames: int
    out: str | None = None
    resume: str | None = None
    report_every: int = 10_000
    checkpoint_every: int = 100_000
    checkpoint_keep: int = 2
    checkpoint_replay: bool = True
    logger: str = "csv"
    eval_episodes: int = 32
    info_keys: Any = None


class Run:
    """Count a training loop's frames and updates, and keep its folder.

    :meth:`track` what training changes, and then enter what :meth:`open` returns. That claims the
    folder, or with ``resume`` restores every part from there. Inside, Ctrl-C and SIGTERM make the
    iteration's end save and raise :class:`Interrupted`.

    Args:
        options: where and how often it writes.
        config: what goes into ``config.yaml``. Its ``recipe`` names the run.
        accelerator: knows the device and the time spent compiling.
        started: the ``time.perf_counter()`` at which set-up began.
    """

    def __init__(
        self, options: RunOptions, config: dict[str, Any], accelerator: Accelerator, started: float
    ) -> None:
        self.options, self.config, self.accelerator = options, config, accelerator
        self._stages: dict[str, int] = {}
        self._stage_steps = 0
        self.frames = self.updates = self._reported_at = self._saved_at = self._frames_before = 0
        self._clock, self._divergence = Clock(accelerator, started), Divergence()
        self._metrics, self._logger = Metrics(), Logger(options.logger)
        self._parts: dict[str, Any] = {}

    def track(self, **parts: Stateful | Tensor | TensorDictBase) -> None:
        """Save and restore these, by name. One named ``replay`` obeys ``checkpoint_replay``."""
        for name, part in parts.items():
            is_plain = isinstance(part, Tensor | TensorDictBase)
            self._parts[name] = TensorState(part) if is_plain else part

    def open(
        self,
        networks: nn.ModuleDict,
        collector: Collector | ActorPool,
        make_agent: Callable[[], Agent],
        measures: Mapping[str, Measure],
        has_stages: bool = False,
    ) -> Self:
        """Return the run, ready to be entered.

        Args:
            networks: what goes into ``weights.pt``, by name.
            collector: its env's episodes are saved with it. A pool's actors are stopped on exit.
            make_agent: returns an agent on ``networks`` themselves, for the final evaluation.
            measures: each is shown every rollout, and adds to the reports and the summary.
            has_stages: whether work goes on after the last frame, through :meth:`stage`.
        """
        self.networks, self._collector, self._make_agent = networks, collector, make_agent
        self._measures, self._has_stages = Measures(dict(measures)), has_stages
        self._pool = collector if isinstance(collector, ActorPool) else None
        self._frames_per_step = getattr(getattr(collector, "env", collector), "frames_per_step", 1)
        if isinstance(collector, ActorPool):
            self._notebook = collector.start_notebook(self._measures.note_keys)
            collector.clock, collector.while_waiting = lambda: self.updates, self._stop_if_asked
        else:
            self._notebook = start_notebook(collector.env, self._measures.note_keys)
        self._stop = StopOnSignal(on_request=_acknowledge)
        for network in networks.values():
            self.accelerator.watch(network)
        self.accelerator.compiler.is_stopping = lambda: self._stop.requested
        self._parts |= {"run": self, "clock": self._clock, "logger": self._logger}
        self._parts |= {"metrics": self._metrics, "networks": networks}
        # Parts are restored in order, and the collector may draw random numbers.
        self._parts |= {
            "collector": self._pool or CollectorState(collector),
            "random": RandomState(),
        }
        return self

    def __enter__(self) -> Self:
        options, config = self.options, self.config
        with ExitStack() as stack:
            if options.resume is None:
                self.folder, lock = folder.claim_new(options.out, config["recipe"])
                stack.callback(lock.release)
            else:
                self.folder = as_path(options.resume)
                stack.callback(folder.lock(self.folder).release)
                restore(self.folder, self._parts, options.total_frames)
                self._keep_solved_weights()
            self._measures.start(self.folder)
            folder.write_config(self.folder, config)
            write_rows(self.folder / "metrics.csv", self._metrics.rows)
            self._logger.open(self.folder, config, self._position)
            self._signals = stack.enter_context(ExitStack())
            self._signals.enter_context(self._stop)
            if self._pool is not None:
                stack.callback(self._pool.shutdown)
            say(f"Training on {self.accelerator.device}, into {self.folder}")
            self._progress = Progress(self.frames, options.total_frames)
            self.accelerator.compiler.waiting = lambda why: self._progress.waiting(why)
            self._held = stack.pop_all()
        self._clock.start_loop()
        return self

    def _keep_solved_weights(self) -> None:
        """A run that ``eval.stop_at`` ended, and that now goes on, has no final weights yet."""
        final = self.folder / "weights.pt"
        if self._measures.is_solved:
            say("It has reached eval.stop_at. To train it further, raise that or set it to null.")
        elif self.frames < self.options.total_frames and final.exists() and self.frames:
            with writing(final):
                final.replace(self.folder / f"weights_{self.frames}.pt")

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        with self._held:
            if isinstance(error, ActorsFailed) and self.frames > self._saved_at:
                self._save(final=False)
            self._progress.close()
            self._logger.close(failed=error is not None)
        if isinstance(error, EnvError | FloatingPointError):  # The second: a solver's failure.
            try:
                self._divergence.check_losses()  # A diverged policy may have broken the env.
            except RunError as cause:
                raise RunError(f"{cause} {self._way_back()}") from error
            raise RunError(f"{error} {self._way_back()}") from error
        if isinstance(error, OSError) and error.errno in _NO_ROOM and error.filename:
            fault = f"{error.filename} could not be written: {error.strerror}."
            raise RunError(f"{fault} {self._way_back()}") from error
        if isinstance(error, RunError):
            error.args = (f"{error} {self._way_back()}",)
            return
        # Ctrl-C also reaches a compiler that is running, which then fails in its own way.
        if isinstance(error, KeyboardInterrupt) or (error and self._stop.requested):
            raise Interrupted(f"Stopped at once. {self._way_back()}") from error

    def _way_back(self) -> str:
        kept = f"The checkpoint of frame {self._saved_at:,} is kept"
        state = kept if self._saved_at else "There is no checkpoint yet"
        return f"{state}: continue with resume={shlex.quote(str(self.folder))}"

    @property
    def _stop_signal(self) -> str | None:
        return self._stop.signal_name or requested_stop()

    @property
    def fraction_done(self) -> float:
        return min(1.0, self.frames / self.options.total_frames)

    def rollouts(self, prepare: Step = lambda rollout: rollout) -> Iterator[TensorDictBase]:
        """Yield the collector's rollouts, until the last frame or until the run is solved.

        ``prepare`` adds what should be logged with each, such as a bonus. After each pass of the
        loop, the run reports and saves if that is due.
        """
        for rollout in () if self._measures.is_solved else self._collector:
            self.collected(rollout := prepare(rollout))
            yield rollout
            self.tick()
            if self._measures.is_solved:
                return

    def drop_unfinished_episodes(self, rows: list[int] | None = None) -> None:
        """Log none of the episodes under way in these envs, or in all, as they were cut short."""
        self._metrics.drop_unfinished_episodes(rows)
        self._measures.drop_unfinished_episodes(rows)

    def collected(self, rollout: TensorDictBase) -> None:
        """Count ``[num_envs, T]`` new steps."""
        self._frames_before, self.frames = self.frames, self.frames + rollout.numel()
        self._stages.clear()  # With more data, they are all done again.
        if self._pool is not None:
            self._metrics.add_figures(self._pool.figures)
            if self._pool.restarted_rows:
                self.drop_unfinished_episodes(self._pool.restarted_rows)
        self._metrics.add_steps(rollout)
        self._measures.add(rollout, self._notebook.take(), self.frames)
        self._progress.advance(rollout.numel())

    def just_passed(self, frame: int) -> bool:
        """Whether the last steps collected included this frame, counting from 1."""
        return self._frames_before < frame <= self.frames

    def just_passed_every(self, frames: int) -> bool:
        """Whether the last steps collected included a multiple of ``frames``."""
        return self._is_due(frames, self._frames_before)

    def checked(self, results: TensorDictBase) -> TensorDictBase:
        """Return ``results``, and stop the run if one of its losses is not finite.

        A GPU's losses are read at the next report or checkpoint, before anything is written.
        """
        self._divergence.add(results, self.frames)
        return results

    def log(self, results: TensorDictBase) -> None:
        """Check an update's losses, and average its single numbers into the next report."""
        self._metrics.add_figures(self.checked(results))

    def tick(self) -> None:
        """End an iteration: evaluate, report and save, if any is due, and stop if asked to."""
        self._clock.end_turn()
        is_last, stop = self.frames >= self.options.total_frames, self._stop_signal
        is_due = self._is_due(self.options.report_every, self._reported_at)
        if is_last or is_due or self._measures.wants_report:
            self._report(is_milestone=is_last)
        is_solved = self._measures.is_solved
        if (
            is_last
            or is_solved
            or stop
            or self._is_due(self.options.checkpoint_every, self._saved_at)
        ):
            self._save(final=is_solved or (is_last and not self._has_stages))
        if stop:
            raise Interrupted(f"Stopped by {stop}.", signal.Signals[stop])

    def _stop_if_asked(self) -> None:
        """Between two iterations, and so without waiting for a late actor."""
        if stop := self._stop_signal:
            if self.frames > self._saved_at:
                self._save(final=False)
            raise Interrupted(f"Stopped by {stop}.", signal.Signals[stop])

    def stage(
        self,
        name: str,
        steps: int,
        report_every: int,
        until: Callable[[], bool] = lambda: False,
        *,
        trains_the_policy: bool = False,
    ) -> Iterator[int]:
        """Yield those of a stage's ``steps`` that are left, and save at each report.

        A stage is work that follows the last frame, such as fitting a model. It ends early once
        ``until()`` is true. If it ``trains_the_policy``, ``eval.every`` evaluates at each report.
        """
        self._progress.close()
        first = steps if self._measures.is_solved else self._stages.get(name, 0)
        if first < steps:
            self._progress = Progress(first, steps, name)
        for step in range(first, steps):
            yield step
            self._stages[name] = steps if until() else step + 1
            self._stage_steps += 1
            self._progress.advance(1)
            self._clock.end_turn()
            is_last, stop = self._stages[name] == steps, self._stop_signal
            if is_due := is_last or (step + 1) % report_every == 0:
                self._report(is_milestone=trains_the_policy)
            if is_due or stop:
                self._save(final=False)
            if stop:
                raise Interrupted(f"Stopped by {stop}.", signal.Signals[stop])
            if is_last or self._measures.is_solved:
                return

    @property
    def _position(self) -> int:
        """What numbers the checkpoints and the logger's steps. It never goes back."""
        return self.frames + self._stage_steps

    def _is_due(self, every: int, last: int) -> bool:
        return self.frames // every > last // every

    def _counters(self) -> dict[str, int]:
        counters = {"frames": self.frames, "updates": self.updates}
        if self._frames_per_step > 1:
            counters["emulator_frames"] = self.frames * self._frames_per_step
        return counters

    def _report(self, *, is_milestone: bool = False) -> None:
        self._divergence.check_all(self.networks, self.frames)
        self._reported_at = self.frames
        row = self._metrics.end_row({**self._counters(), "seconds": self._clock.wall_seconds})
        report = Report(row, self._position, is_milestone, self._metrics.largest_return)
        with self._clock.paused():
            row |= self._measures.columns(report)
        append_last_row(self.folder / "metrics.csv", self._metrics.rows)
        self._progress.report(row)
        self._logger.log(row, self._position)

    def _save(self, *, final: bool) -> None:
        self._divergence.check_all(self.networks, self.frames)
        checkpoints = Checkpoints(self.folder)
        with writing(checkpoints.folder):
            checkpoints.folder.mkdir(exist_ok=True)
        if final:  # First, since they are small and a full disk may refuse the checkpoint.
            save_weights(self.folder, self.networks)
        parts = dict(self._parts)
        if not self.options.checkpoint_replay:
            parts.pop("replay", None)
        checkpoints.save(parts, self._position, self.options.checkpoint_keep)
        self._saved_at = self.frames

    def state_dict(self) -> dict[str, Any]:
        state = {"frames": self.frames, "updates": self.updates, "reported_at": self._reported_at}
        state |= {"stage_steps": self._stage_steps, "warming_up": self.accelerator.is_warming_up}
        return state | {"stages": self._stages, "measures": self._measures.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.frames = self._saved_at = state["frames"]
        self.updates, self._reported_at = state["updates"], state["reported_at"]
        self._stages, self._stage_steps = state["stages"], state["stage_steps"]
        self._measures.load_state_dict(state["measures"])
        if not state["warming_up"]:  # The policy must draw and round as it would have.
            self.accelerator.end_warm_up()

    def finish(self, assess: Callable[[Path], dict[str, Any]] | None = None) -> dict[str, Any]:
        """Evaluate the final agent, write the summary and the plots, and return the summary.

        ``assess`` gets the folder once all is saved, and returns the recipe's own metrics.
        """
        self._collector.shutdown()
        agent = self._make_agent()
        self._progress.close()
        self._signals.close()  # All is saved, so from here on a signal may act at once.
        if self._stop.requested:
            raise KeyboardInterrupt
        # A resumed run that had no frames left has not been through `tick`.
        if self._reported_at < self.frames:
            self._report()
        save_weights(self.folder, self.networks)
        with closing(agent.env):
            episodes, info_keys = self.options.eval_episodes, self.options.info_keys
            evaluation = evaluate(
                agent.env, agent.policy, episodes, agent.gamma, info_keys=info_keys
            )
        title = folder.title_of(self.folder, self.config)
        save_curves(self.folder / "curves.png", self._metrics.rows, title)
        save_episode(self.folder / "episode", evaluation)
        figures = {} if assess is None else assess(self.folder)
        measured = self._counters() | self._clock.figures(self.frames) | evaluation.figures()
        measured |= self._measures.summary(self.folder, title)
        summary = write_summary(self.folder, measured | figures, self.accelerator)
        scores: Row = {name: x for name, x in figures.items() if isinstance(x, float)}
        scores["eval_return"] = summary["eval_return_mean"]
        self._logger.log(scores, self._position)
        return summary


def _acknowledge(name: str) -> None:
    # A signal handler may have interrupted `print`, which cannot be entered twice.
    with suppress(OSError):
        os.write(
            2, f"\n{name}: saving after this iteration. Send it again to quit at once.\n".encode()
        )
