"""Raw scores of whole episodes, in training and in evaluation."""

import time
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.envs import EnvBase

from trl_explore.envs import TaskBatch
from trl_explore.envs.batched import BatchedEnv
from trl_explore.functional import running_returns
from trl_explore.functional.masks import delay
from trl_explore.runs.compile.accelerator import Step
from trl_explore.runs.measures.info import InfoTally
from trl_explore.runs.progress import say
from trl_explore.runs.recording import Recording, record_apart
from trl_explore.transforms.keys import ELAPSED_KEY, next_key

_SECONDS_BETWEEN_LINES = 10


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
    """Each episode's raw return and length, and a record of one of the first env's episodes.

    Attributes:
        discounted: each episode's discounted return, if a discount was given.
        tasks: in a ``TaskBatch``, which episodes were each task's.
        terminated: whether each episode ended by itself, and not at a time limit.
        info: each episode's ``success``, and its value of each chosen key, where the env gave them.
    """

    returns: Tensor
    lengths: Tensor
    first: Recording
    discounted: Tensor | None = None
    tasks: dict[str, Tensor] = field(default_factory=dict)
    terminated: Tensor | None = None
    info: dict[str, list[float]] = field(default_factory=dict)

    def figures(self) -> dict[str, Any]:
        figures = {
            "eval_return_mean": self.returns.mean().item(),
            "eval_return_std": self.returns.std(correction=0).item(),
            "eval_length_mean": self.lengths.mean().item(),
            "eval_episodes": len(self.returns),
        }
        if self.terminated is not None:
            figures["eval_terminated_share"] = self.terminated.double().mean().item()
        figures |= {f"eval_{name}": sum(x) / len(x) for name, x in self.info.items() if x}
        if self.discounted is not None:
            figures["eval_discounted_return_mean"] = self.discounted.mean().item()
        for kind, values in (("return", self.returns), ("discounted_return", self.discounted)):
            for name, own in self.tasks.items():
                if values is not None and own.any():
                    figures[f"eval_{kind}_{name}"] = values[own].mean().item()
        return figures


@torch.no_grad()
def evaluate(
    env: EnvBase,
    policy: Step,
    episodes: int,
    gamma: float | Tensor | None = None,
    *,
    record: bool = True,
    info_keys: Any = None,
) -> Evaluation:
    """Play ``episodes`` fresh episodes in a batched env.

    Each env plays a share that is fixed in advance. Taking the first episodes to finish would
    favour short ones. With ``gamma``, one for all envs or one for each, returns are also
    discounted: by ``("next", "elapsed")`` if the env gives it, and otherwise by steps.
    ``record`` says whether the first episode is rendered, or in a user's env one more episode. A
    long evaluation reports its progress. ``info_keys`` is as in the key ``env.info_keys``.
    """
    rows = torch.arange(env.batch_size[0], device=env.device)
    left = (rows < episodes % len(rows)) + episodes // len(rows)
    # Each env's return, steps, discounted return and time so far.
    sums, finished = torch.zeros(len(rows), 4, dtype=torch.float64, device=env.device), []
    state = env.reset()
    base = getattr(env, "base_env", env)
    is_apart = record and isinstance(base, BatchedEnv) and base.draws_apart
    first, told_at = Recording(env, record and not is_apart), time.monotonic()
    tally, info = InfoTally(info_keys), defaultdict[str, list[float]](list)
    while left.any():
        step = env.step(policy(state))
        reward, over = reward_and_end(step)
        said = base.said(list(tally.statistics)) if isinstance(base, BatchedEnv) else {}
        notes = {key: values.unsqueeze(1) for key, values in said.items()}
        for name, values in tally.add(notes, (over & (left > 0)).unsqueeze(1)).items():
            info[name] += values
        first.add(step, over)
        ones = torch.ones_like(reward)
        elapsed = step.get(next_key(ELAPSED_KEY), ones).flatten()
        weight = 1 if gamma is None else gamma ** sums[:, 3]
        sums += torch.stack([reward, ones, weight * reward, elapsed], dim=1)
        if over.any():
            counted = over & (left > 0)
            ended = step["next", "terminated"]
            finished.append(torch.cat([sums[:, :3], rows.unsqueeze(1), ended], dim=1)[counted])
            left, sums[over] = left - counted.long(), 0
        state = env.maybe_reset(env.step_mdp(step))
        if time.monotonic() - told_at > _SECONDS_BETWEEN_LINES:
            told_at, done, longest = (
                time.monotonic(),
                episodes - int(left.sum()),
                int(sums[:, 1].max()),
            )
            say(f"Evaluating: {done} of {episodes} episodes are over; one is at step {longest:,}.")
    first = record_apart(env, policy) if is_apart else first
    if first.fault is not None:
        say(f"The episode is not drawn: {first.fault}.")
    returns, lengths, discounted, played_by, terminated = torch.cat(finished).cpu().unbind(1)
    names = list(base.tasks) if isinstance(base, TaskBatch) else []
    tasks = {name: played_by % len(names) == place for place, name in enumerate(names)}
    discounted_returns = None if gamma is None else discounted
    return Evaluation(
        returns, lengths, first, discounted_returns, tasks, terminated.bool(), dict(info)
    )
