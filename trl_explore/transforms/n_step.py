"""N-step returns of rewards that were scored on the sample."""

from collections.abc import Sequence

import torch
from tensordict import NestedKey, TensorDictBase
from torchrl.envs import Transform

from trl_explore.functional.masks import episode_starts
from trl_explore.transforms.batches import check_single_steps, check_time_is_last, links
from trl_explore.transforms.keys import MASK_KEY, Keys, next_key, optional_flag, require


class NStepReturns(Transform):
    """Give each step of a sample its n-step return, for TorchRL's off-policy losses.

    TorchRL's ``MultiStep`` merges steps before they are stored, after which a bonus cannot be
    scored again. This merges them in each sample, after the bonus and ``MixRewards``. It returns a
    new TensorDict, so train the bonus on the sample itself.

    The sample is ``[B, T]``, or flat slices from a ``SliceSampler``. A step near the end of its
    slice or episode takes fewer than ``n`` rewards, so make slices several times as long as ``n``.
    Each step's ``"next"`` becomes that of the last step summed, and ``"steps_to_next_obs"`` is
    their number.

    Args:
        n: the most rewards in a return.
        gamma: the discount, which must be the loss's too.
        reward_keys: the rewards to sum, under ``"next"``.
        observation_key: shows which steps of a flat sample follow one another.

    Example:
        >>> from trl_explore.envs import Labyrinth
        >>> merged = NStepReturns(3, 0.5, ["reward"])(Labyrinth().rollout(4))
        >>> merged["next", "reward"].flatten(), merged["steps_to_next_obs"].flatten()
        (tensor([-1.7500, -1.7500, -1.5000, -1.0000]), tensor([3, 3, 2, 1]))
    """

    def __init__(
        self,
        n: int,
        gamma: float,
        reward_keys: Sequence[NestedKey] = ("total_reward",),
        *,
        observation_key: Keys = "observation",
    ) -> None:
        if n < 1 or not 0 <= gamma <= 1 or isinstance(reward_keys, str) or not reward_keys:
            raise ValueError(
                "NStepReturns needs n >= 1, gamma in [0, 1] and a list of reward_keys, but got "
                f"{n}, {gamma} and {reward_keys!r}."
            )
        super().__init__(in_keys=list(reward_keys), out_keys=list(reward_keys))
        self.n, self.gamma, self.observation_key = n, gamma, observation_key

    def _links(self, batch: TensorDictBase) -> torch.Tensor:
        """Mark the steps, flattened, that go on from the one before."""
        if batch.ndim == 1:
            if (linked := links(batch, self.observation_key, "done", self)) is None:
                raise ValueError(
                    "NStepReturns needs [B, T] steps, or a flat sample with a buffer's 'index'. "
                    "For one env's rollout, pass rollout.unsqueeze(0)."
                )
            return linked
        flags = (optional_flag(batch, key) for key in (("next", "done"), "is_init", MASK_KEY))
        rows = [None if x is None else x.reshape(-1, batch.shape[-1]) for x in flags]
        starts = episode_starts(*rows)  # type: ignore[arg-type]
        linked = ~starts & (torch.arange(starts.shape[1], device=starts.device) > 0)
        return (linked if rows[2] is None else linked & rows[2]).flatten()

    def forward(self, batch: TensorDictBase) -> TensorDictBase:
        check_single_steps(batch, self)
        check_time_is_last(batch)
        goes_on, flat = self._links(batch).roll(-1), batch.reshape(-1)
        rewards = [require(flat, next_key(key), self) for key in self.in_keys]
        first = last = torch.arange(len(goes_on), device=goes_on.device)
        sums = rewards
        for power in range(1, self.n):
            is_added = goes_on[last]
            last = last + is_added
            weight = self.gamma**power * is_added
            sums = [
                total + weight.view(-1, *[1] * (reward.ndim - 1)) * reward[last]
                for total, reward in zip(sums, rewards, strict=True)
            ]
        after = flat.get("next")[last].set("original_reward", rewards[0])
        for key, total in zip(self.in_keys, sums, strict=True):
            after.set(key, total)
        merged = flat.exclude("next").set("next", after)
        return merged.set("steps_to_next_obs", (last - first + 1).unsqueeze(1)).reshape(batch.shape)

    def _call(self, *_: TensorDictBase) -> TensorDictBase:
        raise RuntimeError("NStepReturns is for samples: call it on those, and not on an env.")

    _reset = _call
