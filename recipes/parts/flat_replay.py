"""TorchRL's stock buffer of single steps, of the size and in the place that ``replay.*`` gives."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from torchrl.data import ReplayBuffer, TensorStorage
from torchrl.envs import EnvBase

from trl_explore.data.streams import first_rows
from trl_explore.data.window_storage import allocate
from trl_explore.functional.nested import leaves
from trl_explore.recipes.parts.bonuses import bonuses_in
from trl_explore.recipes.parts.dqn import make_scorers
from trl_explore.recipes.parts.replay import WithReplay
from trl_explore.runs.files import as_path
from trl_explore.runs.resources import check_replay_fits
from trl_explore.transforms import IntrinsicReward

_MOST_BYTES_AT_ONCE = 2**22


def stored_keys(bonuses: Sequence[IntrinsicReward]) -> list[NestedKey]:
    """A bonus's value is not among them, since it is scored again on each sample."""
    after = [("next", key) for key in ("observation", "reward", "done", "terminated")]
    needed = [key for bonus in bonuses for key in (*bonus.in_keys, *bonus.step_keys)]
    return list(dict.fromkeys(["observation", "action", *after, *needed]))


def make_flat_buffer(
    cfg: WithReplay, env: EnvBase, bonuses: Sequence[IntrinsicReward]
) -> ReplayBuffer:
    replay, example = cfg.replay, env.fake_tensordict().unsqueeze(1)
    example["is_init"].fill_(True)
    for scorer in bonuses_in(make_scorers(bonuses)):
        scorer.follow(example)
    step = leaves(example.select(*stored_keys(bonuses))[0, 0])
    device = torch.device("cpu") if replay.on_cpu or replay.memmap_dir else env.device
    needed = replay.capacity * sum(value.nbytes for value in step.values())
    check_replay_fits(needed, device, replay.memmap_dir)
    folder = None if replay.memmap_dir is None else as_path(replay.memmap_dir)
    columns = {
        key: allocate((replay.capacity, *value.shape), value.dtype, device, folder)
        for key, value in step.items()
    }
    storage = TensorStorage(TensorDict(columns, [replay.capacity], device), device=device)
    buffer = ReplayBuffer(storage=storage)
    buffer.empty()
    return buffer


def batches(buffer: ReplayBuffer, count: int, size: int) -> Iterator[TensorDictBase]:
    """Yield uniform samples. No update changes them, so many are sampled at once."""
    if count:
        step_bytes = sum(value.nbytes for value in leaves(buffer[:1]).values())
        together = max(1, _MOST_BYTES_AT_ONCE // (size * step_bytes))
        for done in range(0, count, together):
            yield from buffer.sample(size * min(together, count - done)).split(size)


class FlatReplayState:
    """Save the steps that a buffer holds. Its own ``state_dict`` has the empty slots too."""

    def __init__(self, buffer: ReplayBuffer) -> None:
        self.buffer = buffer

    def state_dict(self) -> dict[str, Any]:
        count = len(self.buffer)
        kept = self.buffer[:count].apply(lambda x: first_rows(x, count)).to_dict()
        return {"steps": kept, "count": count, "writer": self.buffer.writer.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.buffer.empty()
        if state["count"]:
            self.buffer.extend(TensorDict(state["steps"], [state["count"]]))
        self.buffer.writer.load_state_dict(state["writer"])
