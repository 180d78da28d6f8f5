"""A bonus inside TorchRL's ``Trainer``."""

from typing import Any, Literal

from tensordict import TensorDictBase
from torchrl.trainers import Trainer, TrainerHookBase

from trl_explore.integrations.learner import BonusLearner
from trl_explore.transforms import IntrinsicReward
from trl_explore.transforms.keys import next_key


class BonusHook(TrainerHookBase):
    """Train a bonus inside a ``Trainer``, log it, anneal it, and save it with the trainer.

    The trainer's optimiser knows only its loss module, so without this a bonus never learns.

    Args:
        bonus: the one on the collector's env, or one that a post-processor follows with.
        on: with ``"rollouts"`` it learns from each collected batch, and with ``"samples"`` it takes
            one step on each replay sample, so register it after the replay buffer's hooks. Either
            way, replay samples are scored again with the present weights.
        **options: those of :class:`BonusLearner`.
    """

    def __init__(
        self,
        bonus: IntrinsicReward,
        *,
        on: Literal["rollouts", "samples"] = "rollouts",
        **options: Any,
    ) -> None:
        if on not in ("rollouts", "samples"):
            raise ValueError(f"on must be 'rollouts' or 'samples', got {on!r}.")
        self.bonus, self.on, self.learner = bonus, on, BonusLearner(bonus, **options)
        self._losses: dict[str, float] = {}
        self._sees_samples = on == "samples"

    def register(self, trainer: Trainer, name: str = "bonus") -> None:
        if self.on == "rollouts" and trainer.async_collection:
            raise ValueError("With async_collection a trainer sees no rollouts: use on='samples'.")
        self._trainer, self._name = trainer, name
        trainer.register_module(name, self)
        trainer.register_op("pre_steps_log", self._after_collecting)
        if self.on == "samples":
            trainer.register_op("process_optim_batch", self._on_sample)

    def _after_collecting(self, rollout: TensorDictBase | None) -> dict[str, Any]:
        self.bonus.anneal(self._trainer.collected_frames)
        self._rollout, logged = rollout, {}
        if not self._sees_samples:  # Only now, so that it follows any hook that samples.
            self._trainer.register_op("process_optim_batch", self._rescored)
            self._sees_samples = True
        if rollout is not None:
            if rollout.get(next_key(self.bonus.out_key), None) is None:
                raise KeyError(
                    f"The collected batch has no {next_key(self.bonus.out_key)}. Append the bonus "
                    "to the env, or give the collector postproc=bonus.follow."
                )
            logged["raw"] = rollout[next_key(self.bonus.raw_key)].mean().item()
            logged["scaled"] = rollout[next_key(self.bonus.out_key)].mean().item()
            if self.on == "rollouts":
                self._losses = self.learner.fit(rollout)
        return {f"{self._name}_{key}": value for key, value in (logged | self._losses).items()}

    def _on_sample(self, sample: TensorDictBase) -> TensorDictBase:
        if sample is self._rollout:
            raise RuntimeError(
                "BonusHook(on='samples') got the collected batch. Register it after the hook that "
                "samples from replay."
            )
        self._losses = self.learner.step(sample)
        return self.bonus(sample)

    def _rescored(self, batch: TensorDictBase) -> TensorDictBase:
        is_on_policy = batch is self._rollout or "advantage" in batch
        return batch if is_on_policy else self.bonus(batch)

    def state_dict(self) -> dict[str, Any]:
        return self.learner.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.learner.load_state_dict(state_dict)
