"""A training loop's counters, reports and checkpoints."""

import errno
import os
import shlex
import signal
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any, Self

from tensordict import TensorDictBase
from torch import Tensor, nn
from torchrl.checkpoint import StopOnSignal
from torchrl.collectors import Collector
from torchrl.envs import EnvBase

from trl_explore.envs import EnvError
from trl_explore.envs.notes import start_notebook
from trl_explore.runs import folder
from trl_explore.runs.actors.pool import ActorPool
from trl_explore.runs.agent import Agent
from trl_explore.runs.checkpoints import Checkpoints, Stateful
from trl_explore.runs.compile.accelerator import Accelerator
from trl_explore.runs.episodes import evaluate
from trl_explore.runs.errors import (
    ActorsFailed,
    Interrupted,
    RunError,
    requested_stop,
)
from trl_explore.runs.files import as_path, writing
from trl_explore.runs.measures.base import Measure, Measures, Report
from trl_explore.runs.measures.bonus_watch import BonusWatch
from trl_explore.runs.measures.coverage import Coverage
from trl_explore.runs.measures.evaluations import Evaluations
from trl_explore.runs.measures.info import EpisodeInfo
from trl_explore.runs.metrics import Clock, Divergence, Metrics, Row, append_last_row, write_rows
from trl_explore.runs.plots import save_curves, save_episode
from trl_explore.runs.progress import Logger, Progress, say
from trl_explore.runs.resuming import restore
from trl_explore.runs.states import CollectorState, RandomState, TensorState
from trl_explore.runs.summary import write_summary
from trl_explore.runs.weights import save_weights
from trl_explore.transforms import IntrinsicReward

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class Run:
    """Count a training loop's frames and updates, and keep its folder.

    Entering it claims the folder, or with ``resume`` restores every part from there. Inside, Ctrl-C
    and SIGTERM make the next :meth:`tick` save and raise :class:`Interrupted`.

    Args:
        name: the recipe's name.
        config: the resolved config. ``out``, ``resume``, ``total_frames``, ``report_every``,
            ``logger``, ``env.info_keys``, and the keys under ``eval``, ``coverage`` and
            ``checkpoint_*`` are read from it.
        accelerator: knows the device and the time spent compiling.
        networks: what goes into ``weights.pt``, by name.
        state: everything else that training changes, by name: tensors, TensorDicts, and objects
            with a ``state_dict``. One named ``"replay"`` is subject to ``checkpoint_replay``.
        collector: its env's episodes are saved with it. A pool's actors are stopped on exit.
        started: the ``time.perf_counter()`` at which set-up began.
        has_stages: whether work goes on after the last frame, through :meth:`stage`.
        make_agent: returns an agent on ``networks`` themselves, for ``eval.every``.
    """

    def __init__(
        self,
        name: str,
        config: dict[str, Any],
        accelerator: Accelerator,
        networks: nn.ModuleDict,
        state: Mapping[str, Stateful | Tensor | TensorDictBase],
        collector: Collector | ActorPool,
        *,
        started: float | None = None,
        has_stages: bool = False,
        make_agent: Callable[[], Agent],
    ) -> None:
        self.name, self.config, self.accelerator = name, config, accelerator
        self.networks, self._has_stages = networks, has_stages
        self._bonuses = [x for x in networks.children() if isinstance(x, IntrinsicReward)]
        self._stages: dict[str, int] = {}
        self._stage_steps = 0
        self.frames = self.updates = self._reported_at = self._saved_at = self._frames_before = 0
        self._pool = collector if isinstance(collector, ActorPool) else None
        if self._pool is not None:
            self._pool.clock, self._pool.while_waiting = lambda: self.updates, self._stop_if_asked
        self._frames_per_step = getattr(getattr(collector, "env", collector), "frames_per_step", 1)
        self._clock = Clock(accelerator, time.perf_counter() if started is None else started)
        self._metrics, self._logger = Metrics(), Logger(config["logger"])
        self._divergence = Divergence()
        env = collector.example_env if isinstance(collector, ActorPool) else collector.env
        self._measures = Measures(_measures_of(config, env, networks, make_agent))
        keys = self._measures.note_keys
        self._notebook = (
            self._pool.start_notebook(keys) if self._pool else start_notebook(env, keys)
        )
        self._stop = StopOnSignal(on_request=_acknowledge)
        accelerator.watch(networks)
        accelerator.compiler.is_stopping = lambda: self._stop.requested
        self._parts: dict[str, Any] = {
            name: TensorState(part) if isinstance(part, Tensor | TensorDictBase) else part
            for name, part in state.items()
        }
        self._parts |= {"run": self, "clock": self._clock, "logger": self._logger}
        self._parts |= {"metrics": self._metrics, "networks": networks}
        # Parts are restored in order, and the collector may draw random numbers.
        self._parts |= {
            "collector": self._pool or CollectorState(collector),
            "random": RandomState(),
        }

    def __enter__(self) -> Self:
        config = self.config
        with ExitStack() as stack:
            if config["resume"] is None:
                self.folder, lock = folder.claim_new(config["out"], self.name)
                stack.callback(lock.release)
            else:
                self.folder = as_path(config["resume"])
                stack.callback(folder.lock(self.folder).release)
                restore(self.folder, self._parts, config["total_frames"])
                self._keep_solved_weights()
            self._measures.start(self.folder)
            folder.write_config(self.folder, self.name, config)
            write_rows(self.folder / "metrics.csv", self._metrics.rows)
            self._logger.open(self.folder, config, self._position)
            self._signals = stack.enter_context(ExitStack())
            self._signals.enter_context(self._stop)
            if self._pool is not None:
                stack.callback(self._pool.shutdown)
            say(f"Training on {self.accelerator.device}, into {self.folder}")
            self._progress = Progress(self.frames, config["total_frames"])
            self._held = stack.pop_all()
        self._clock.start_loop()
        return self

    def _keep_solved_weights(self) -> None:
        """A run that ``eval.stop_at`` ended, and that now goes on, has no final weights yet."""
        final = self.folder / "weights.pt"
        if self._measures.is_solved:
            say("It has reached eval.stop_at. To train it further, raise that or set it to null.")
        elif self.frames < self.config["total_frames"] and final.exists() and self.frames:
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
        return min(1.0, self.frames / self.config["total_frames"])

    def unless_solved(self, rollouts: Iterable[TensorDictBase]) -> Iterator[TensorDictBase]:
        """Yield a collector's rollouts, until an evaluation reaches ``eval.stop_at``."""
        for rollout in () if self._measures.is_solved else rollouts:
            yield rollout
            if self._measures.is_solved:
                return

    def drop_unfinished_episodes(self, rows: list[int] | None = None) -> None:
        """Log none of the episodes under way in these envs, or in all, as they were cut short."""
        self._metrics.drop_unfinished_episodes(rows)
        self._measures.drop_unfinished_episodes(rows)

    def collected(self, rollout: TensorDictBase) -> None:
        """Count ``[num_envs, T]`` new steps, and move each bonus's scale along its schedule."""
        self._frames_before, self.frames = self.frames, self.frames + rollout.numel()
        for bonus in self._bonuses:
            bonus.anneal(self.frames)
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
        return self._frames_before // frames < self.frames // frames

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
        is_last, stop = self.frames >= self.config["total_frames"], self._stop_signal
        is_due = self._is_due("report_every", self._reported_at)
        if is_last or is_due or self._measures.wants_report:
            self._report(is_milestone=is_last)
        is_solved = self._measures.is_solved
        if is_last or is_solved or stop or self._is_due("checkpoint_every", self._saved_at):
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

    def _is_due(self, key: str, last: int) -> bool:
        return self.frames // self.config[key] > last // self.config[key]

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
        if not self.config["checkpoint_replay"]:
            parts.pop("replay", None)
        checkpoints.save(parts, self._position, self.config["checkpoint_keep"])
        self._saved_at = self.frames

    def state_dict(self) -> dict[str, Any]:
        state = {"frames": self.frames, "updates": self.updates, "reported_at": self._reported_at}
        state |= {"stage_steps": self._stage_steps, "warming_up": self.accelerator.is_warming_up}
        return state | {"stages": self._stages, "measures": self._measures.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.frames = self._saved_at = state["frames"]
        self.updates, self._reported_at = state["updates"], state["reported_at"]
        self._stages, self._stage_steps = state.get("stages", {}), state.get("stage_steps", 0)
        self._measures.load_state_dict(state["measures"])
        if not state.get("warming_up"):  # The policy must draw and round as it would have.
            self.accelerator.end_warm_up()

    def finish(
        self, agent: Agent, assess: Callable[[Path], dict[str, Any]] | None = None
    ) -> dict[str, Any]:
        """Evaluate the final agent, write the summary and the plots, and return the summary.

        ``assess`` gets the folder once all is saved, and returns the recipe's own metrics.
        """
        self._progress.close()
        self._signals.close()  # All is saved, so from here on a signal may act at once.
        if self._stop.requested:
            raise KeyboardInterrupt
        # A resumed run that had no frames left has not been through `tick`.
        if self._reported_at < self.frames:
            self._report()
        save_weights(self.folder, self.networks)
        with closing(agent.env):
            episodes = self.config["eval"]["episodes"]
            info_keys = self.config.get("env", {}).get("info_keys")
            evaluation = evaluate(
                agent.env, agent.policy, episodes, agent.gamma, info_keys=info_keys
            )
        title = folder.title_of(self.folder, self.name, self.config)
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


def _measures_of(
    config: dict[str, Any], env: EnvBase, networks: nn.Module, make_agent: Callable[[], Agent]
) -> dict[str, Measure]:
    info_keys, scoring = config["env"].get("info_keys"), config["eval"]
    measures = {
        "info": EpisodeInfo(info_keys),
        "coverage": Coverage.of(env, **config["coverage"]),
        "watch": BonusWatch(
            networks,
            config.get("learner", {}).get("extrinsic_weight", 1.0),
            is_a_product=config.get("bonus", {}).get("times") is not None,
        ),
        "evaluations": Evaluations(
            networks,
            make_agent,
            every=scoring["every"],
            episodes=scoring["episodes"],
            stop_at=scoring["stop_at"],
            seed=config["seed"],
            info_keys=info_keys,
        ),
    }
    return {name: measure for name, measure in measures.items() if measure is not None}


def _acknowledge(name: str) -> None:
    # A signal handler may have interrupted `print`, which cannot be entered twice.
    with suppress(OSError):
        os.write(
            2, f"\n{name}: saving after this iteration. Send it again to quit at once.\n".encode()
        )
