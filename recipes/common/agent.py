"""The base class of a script's ``Agent``."""

from typing import Any

import torch
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn
from torchrl.data import Categorical
from torchrl.envs import EnvBase

from trl_explore import runs
from trl_explore.recipes.common.bonuses import streams_and_factors
from trl_explore.recipes.common.envs import Role
from trl_explore.recipes.common.units import reward_scales
from trl_explore.transforms import IntrinsicReward, MixRewards
from trl_explore.transforms.keys import action_mask_key


class BaseAgent(nn.ModuleDict):
    """A recipe's networks, built alike for training, for remote actors and for loading.

    Each module that ``__init__`` assigns is a network of ``weights.pt``, under that name. A
    subclass also writes :meth:`evaluation_policy`, and :meth:`attach` if its policy reads more than
    the env gives.
    """

    def __init__(self, cfg: Any, env: EnvBase) -> None:
        super().__init__()
        self.cfg, self.device = cfg, env.device

    @classmethod
    def make_env(cls, cfg: Any, device: torch.device, role: Role = "learner") -> EnvBase:
        """Return the env of ``env=``, as this agent reads it."""
        return cfg.env.build(cfg, device, role)

    def evaluation_policy(self, env: EnvBase) -> TensorDictModuleBase:
        """Return the policy that is scored and exported."""
        raise NotImplementedError

    def attach(self, env: EnvBase) -> EnvBase:
        """Append the transforms that the evaluation policy reads from."""
        return env

    def discount(self, env: EnvBase) -> float | Tensor | None:
        """Return the discount of its score, if that is discounted."""
        return None

    def acting(self, env: EnvBase, accelerator: runs.Accelerator) -> runs.Acting:
        """Return what collects the training steps. Only a recipe with ``collector=`` needs this."""
        raise NotImplementedError

    def to_evaluate(self, env: EnvBase) -> runs.Agent:
        """Return these very networks, ready to play in an env that was made for evaluation."""
        policy, discount = self.evaluation_policy(env), self.discount(env)
        return runs.Agent(policy, self.attach(env), self, self.attach, discount)

    @property
    def bonuses(self) -> list[IntrinsicReward]:
        return [network for network in self.children() if isinstance(network, IntrinsicReward)]

    def reward_mix(self, bonuses: list[IntrinsicReward], key: str = "total_reward") -> MixRewards:
        """Return what sums ``bonuses`` and the task's reward, in the units of these networks."""
        streams, factors = streams_and_factors(getattr(self.cfg, "bonus", None), bonuses)
        return MixRewards(
            ["reward", *streams],
            key,
            clip_streams=self.cfg.env.clip_streams,
            scales=reward_scales(self),
            factors=factors,
        ).to(self.device)


def num_actions(cfg: Any, env: EnvBase, agent: str) -> int:
    if not isinstance(env.action_spec_unbatched, Categorical):
        raise runs.SettingError(
            f"{cfg.env.as_typed} has continuous actions: {agent} needs an env with discrete ones."
        )
    return env.action_spec_unbatched.n


def refuse_action_masks(cfg: Any, env: EnvBase, agent: str) -> None:
    if action_mask_key(env) is not None:
        raise runs.SettingError(
            f"{cfg.env.as_typed} marks its legal actions in {env.simulators.mask_source}, and "
            f"{agent} cannot keep to them in imagination. Use ppo_bonus, r2d2_curiosity or a DQN, "
            "or if the env takes illegal actions too, set env.action_mask=null."
        )
