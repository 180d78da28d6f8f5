"""A world model as an env."""

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torchrl.data import Binary, Composite, TensorSpec, Unbounded
from torchrl.envs import ModelBasedEnvBase

from trl_explore.modules import Rules, TimedModel


class ImaginedEnv(ModelBasedEnvBase):
    """Many imagined episodes at once, with the reward and termination of the real ones.

    The timer samples each gap, and the model predicts the rest. Beside the real env's keys it has
    ``"latent"``, ``"time"``, ``"step_count"`` and ``"is_init"``, and it holds no other state. Its
    steps have no gradient. An episode is truncated at the rules' time limit or at ``max_steps``.

    Args:
        model: is shared and not copied.
        rules: the task's.
        action_spec: the action spec of one env.
        starts: ``[N, D]`` real observations. Each episode begins at one, with a fresh latent. The
            attribute may be replaced.
        num_envs: the episodes that step together.
        max_steps: the most decisions in an episode.

    Example:
        >>> from trl_explore.envs import WindyGrid
        >>> from trl_explore.modules import LatentODE
        >>> real = WindyGrid(num_envs=8)
        >>> model, starts = LatentODE.from_env(real), real.reset()["observation"]
        >>> dream = ImaginedEnv(model, real.rules, real.action_spec_unbatched, starts, num_envs=100)
        >>> dream.rollout(5, break_when_any_done=False)["next", "reward"].shape
        torch.Size([100, 5, 1])
    """

    def __init__(
        self,
        model: TimedModel,
        rules: Rules,
        action_spec: TensorSpec,
        starts: Tensor,
        *,
        num_envs: int = 1,
        max_steps: int | None = None,
    ) -> None:
        if starts.ndim != 2 or not len(starts) or starts.shape[1] != model.observation_size:
            raise ValueError(
                f"starts must be [N, {model.observation_size}], got {list(starts.shape)}."
            )
        super().__init__(model, device=model.decoder.weight.device, batch_size=[num_envs])
        self.rules, self.starts, self.max_steps = rules, starts, max_steps or torch.inf
        flag = Binary(1, dtype=torch.bool)

        def batched(**specs: TensorSpec) -> Composite:
            return Composite(specs).expand(num_envs).to(self.device)

        self.full_observation_spec = batched(
            observation=Unbounded(model.observation_size),
            latent=Unbounded(model.latent_size),
            step_count=Unbounded(1, dtype=torch.long),
            **{name: Unbounded(1) for name in ("elapsed", "time")},
            is_init=flag,
        )
        self.full_action_spec = batched(action=action_spec)
        self.full_reward_spec = batched(reward=Unbounded(1))
        self.full_done_spec = batched(done=flag, terminated=flag, truncated=flag)

    def _reset(self, tensordict: TensorDictBase | None = None, **_: object) -> TensorDictBase:
        count = self.batch_size[0]
        chosen = torch.randint(len(self.starts), (count,), device=self.starts.device)
        first = self.full_observation_spec.zero().update(self.full_done_spec.zero())
        first["observation"] = self.starts[chosen].to(self.device, torch.float32)
        first["latent"], first["is_init"] = self.world_model.first_latent(count), ~first["is_init"]
        return first

    @torch.no_grad()
    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        before, action = tensordict["observation"], tensordict["action"]
        after, latent, gap = self.world_model.step(before, action, tensordict["latent"])
        time, steps = tensordict["time"][:, 0] + gap, tensordict["step_count"][:, 0] + 1
        terminated = self.rules.terminal(after)
        done = terminated | (time >= self.rules.time_limit) | (steps >= self.max_steps)
        columns = {"reward": self.rules.reward(before, action, after, gap).float()}
        columns |= {"elapsed": gap, "time": time, "step_count": steps}
        columns |= {"done": done, "terminated": terminated, "truncated": done & ~terminated}
        columns["is_init"] = torch.zeros_like(done)
        values = {name: column.unsqueeze(1) for name, column in columns.items()}
        return TensorDict(
            values | {"observation": after, "latent": latent}, [len(gap)], self.device
        )

    def _set_seed(self, seed: int | None) -> None:
        """It samples from torch's global generator, as the model does."""
