"""Saying when a bonus is going wrong, once for each way."""

from pathlib import Path
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import nn

from trl_explore.envs.notes import Notes
from trl_explore.runs.measures.base import Measure, Report
from trl_explore.runs.metrics import Row
from trl_explore.runs.progress import say
from trl_explore.transforms import IntrinsicReward, RewardScale
from trl_explore.transforms.keys import next_key
from trl_explore.transforms.networks import embed_fixed

_REPORTS_IN_A_ROW = 3
_VANISHED, _COLLAPSED = 1e-3, 1e-2  # Shares of the largest spread so far.
_MOST_EMBEDDED = 256


class BonusWatch(Measure):
    """Look at a run's bonuses at each report. A fault must last three reports to be told.

    Args:
        networks: its children that are bonuses are watched.
        extrinsic_weight: what the learner multiplies the task's reward by.
        is_a_product: whether the bonuses multiply one another, so that none has a size of its own.

    Attributes:
        warnings: what it has said.
    """

    def __init__(
        self, networks: nn.Module, extrinsic_weight: float = 1.0, *, is_a_product: bool = False
    ) -> None:
        children = dict(networks.named_children())
        self._bonuses = {name: x for name, x in children.items() if isinstance(x, IntrinsicReward)}
        self._scale = next((x for x in networks.modules() if isinstance(x, RewardScale)), None)
        self._weight, self._is_a_product = extrinsic_weight, is_a_product
        self._rollout: TensorDictBase | None = None
        self._peaks: dict[str, float] = {}
        self._streaks: dict[str, int] = {}
        self.warnings: list[str] = []

    def add(self, rollout: TensorDictBase, notes: Notes, frames: int) -> None:
        self._rollout = rollout

    def columns(self, report: Report) -> Row:
        """Warn of what the newest rollout and the row show. It has no column of its own."""
        rollout, self._rollout = self._rollout, None
        if rollout is not None and report.row["updates"]:
            self._look(rollout, report.row, report.largest_return)
        return {}

    def summary(self, folder: Path, title: str) -> dict[str, Any]:
        return {"warnings": self.warnings} if self.warnings else {}

    def _look(self, rollout: TensorDictBase, row: Row, largest_return: float) -> None:
        is_improving = self._rises("return", row["episode_return"])
        for place, (name, bonus) in enumerate(self._bonuses.items()):
            given = rollout.get(next_key(bonus.out_key), None)
            if given is None or not bonus.scale or given.numel() < 16:
                continue
            who = "The bonus" if name == "bonus" else f"The bonus {name.removeprefix('bonus_')}"
            is_collapsed = self._check_embedding(who, bonus, rollout)
            if not is_collapsed and bonus.annealed is None:
                self._check_spread(who, bonus, given)
            if row["episode_length"] is not None and not self._is_a_product:
                column = "bonus_scaled" if place == 0 else f"{bonus.out_key}_scaled"
                per_step = (row.get(column) or 0) * (row.get("exploring_weight") or 1)
                earned = per_step * row["episode_length"]
                self._check_size(who, earned, largest_return, is_improving)

    def _rises(self, name: str, value: float | None) -> bool:
        if is_higher := value is not None and value > self._peaks.get(name, -float("inf")):
            self._peaks[name] = value
        return is_higher

    def _note(self, fault: str, is_so: bool, message: str) -> bool:
        """A streak that has been told stays at its length for good."""
        streak = self._streaks.get(fault, 0)
        if streak < _REPORTS_IN_A_ROW:
            self._streaks[fault] = streak = streak + 1 if is_so else 0
            if streak == _REPORTS_IN_A_ROW:
                self.warnings.append(message)
                say(f"Warning: {message}")
        return is_so

    def _check_spread(self, who: str, bonus: IntrinsicReward, given: torch.Tensor) -> None:
        spread, size = given.std().item(), given.abs().mean().item()
        self._rises(f"{who} spread", spread)
        if spread <= 1e-6 * size and size:
            key = "bonus.observation_keys"
            if "resolution" in bonus.options:
                key = f"bonus.resolution or {key}"
            advice = f"is the same on every step, so it tells no two states apart. Change {key}."
        else:
            key = "bonus.momentum or bonus.lr" if bonus.loss_keys else "bonus.resolution"
            advice = (
                "has vanished: it varies by under a thousandth of what it did. Unless the task is "
                f"solved, lower {key}."
            )
        is_flat = spread <= max(1e-6 * size, _VANISHED * self._peaks[f"{who} spread"])
        self._note(f"{who} vanished", is_flat, f"{who} {advice}")

    def _check_embedding(self, who: str, bonus: IntrinsicReward, rollout: TensorDictBase) -> bool:
        encoder: Any = getattr(bonus, "encoder", None)
        key = bonus.observation_key
        is_trained = isinstance(encoder, nn.Module) and any(
            weight.requires_grad for weight in encoder.parameters()
        )
        if not is_trained or rollout.get(key, None) is None or bonus.num_agents:
            return False
        steps = rollout.select(key).reshape(-1)
        seen = bonus.as_seen(key, steps[:: max(1, len(steps) // _MOST_EMBEDDED)].get(key))
        if bool((seen == seen[:1].expand_as(seen)).all()):
            return False
        spread = embed_fixed(encoder, seen).flatten(1).std(0).square().mean().sqrt().item()
        self._rises(f"{who} embedding", spread)
        lever = "bonus.forward_weight" if "forward_weight" in bonus.options else "bonus.lr"
        return self._note(
            f"{who} collapsed",
            spread <= _COLLAPSED * self._peaks[f"{who} embedding"],
            f"{who}'s embedding has collapsed: different observations lie under a hundredth as "
            f"far apart as they did. Lower {lever}.",
        )

    def _check_size(self, who: str, earned: float, largest: float, is_improving: bool) -> None:
        factor = 1.0 if self._scale is None else self._scale.factor.mean().item()
        most = largest * factor * abs(self._weight)
        key = "bonus.scale" if who == "The bonus" else "its scale in bonus.plus"
        self._note(
            f"{who} outweighs",
            0 < most < abs(earned) and not is_improving,
            f"{who} outweighs the task: it sums to {earned:.3g} over an episode, where the task's "
            f"reward has summed to {most:.3g} at most, in the learner's units. Lower {key}.",
        )

    def state_dict(self) -> dict[str, Any]:
        return {"peaks": self._peaks, "streaks": self._streaks, "warnings": self.warnings}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._peaks, self._streaks = dict(state["peaks"]), dict(state["streaks"])
        self.warnings = list(state["warnings"])
