"""Raw scores of whole episodes, in training and in evaluation."""

from dataclasses import dataclass

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.envs import EnvBase

from trl_explore.functional import running_returns
from trl_explore.functional.masks import delay
from trl_explore.runs.compiling import Step

_MOST_PICTURES = 1000


def reward_and_end(steps: TensorDictBase) -> tuple[Tensor, Tensor]:
    """Return the task's own reward, and where a scored episode ends: on Atari, the whole game."""
    after = steps.get("next")
    over = after.get("game_over", after.get("done"))
    return after.get("reward").squeeze(-1), over.squeeze(-1)


class EpisodeTally:
    """Sum each env's reward and steps, across batches."""

    def __init__(self) -> None:
        self.unfinished: Tensor | None = None

    def add(self, reward: Tensor, over: Tensor) -> tuple[Tensor, Tensor]:
        """Take ``[num_envs, T]`` steps. Return the return and length of each episode that ended."""
        both = torch.cat([reward, torch.ones_like(reward)]).double()
        over = over.repeat(2, 1)
        carried = torch.zeros_like(both[:, 0]) if self.unfinished is None else self.unfinished
        sums = running_returns(both, delay(over, torch.zeros_like(over[:, 0])), carried, gamma=1.0)
        self.unfinished = sums[:, -1].where(~over[:, -1], 0.0)
        returns, lengths = sums[over].view(2, int(over.sum()) // 2)
        return returns, lengths


@dataclass
class Evaluation:
    """Each episode's raw return and length, and pictures of the first, if the env can be drawn."""

    returns: Tensor
    lengths: Tensor
    pictures: list[np.ndarray]


@torch.no_grad()
def evaluate(env: EnvBase, policy: Step, episodes: int) -> Evaluation:
    """Play ``episodes`` fresh episodes in a batched env.

    Each env plays a share that is fixed in advance. Taking the first episodes to finish would
    favour short ones.
    """
    envs = env.batch_size[0]
    left = (torch.arange(envs, device=env.device) < episodes % envs) + episodes // envs
    tally, returns, lengths = EpisodeTally(), [], []
    draw = getattr(env, "draw", lambda: None)
    state, pictures = env.reset(), [draw()]
    drawing = pictures[0] is not None
    while left.any():
        step = env.step(policy(state))
        reward, over = reward_and_end(step)
        if drawing:
            pictures.append(draw())
            drawing = not over[0] and len(pictures) < _MOST_PICTURES
        counted = over & (left > 0)
        finished = tally.add(reward.unsqueeze(1), counted.unsqueeze(1))
        returns.append(finished[0])
        lengths.append(finished[1])
        left = left - counted.long()
        state = env.maybe_reset(env.step_mdp(step))
    drawn = [picture for picture in pictures if picture is not None]
    return Evaluation(torch.cat(returns).cpu(), torch.cat(lengths).cpu(), drawn)
