"""What a bonus keeps of each env's episode between two calls."""

import itertools
from collections.abc import Callable

import torch
from tensordict import TensorDictBase
from torch import Tensor

from trl_explore.functional.masks import delay
from trl_explore.functional.nested import Observation, tensors_in
from trl_explore.transforms.batches import Rows, check
from trl_explore.transforms.keys import EPISODE_KEY, optional_flag
from trl_explore.transforms.normalizers import State

CARRIED = "carried."  # What comes before the name of each carried tensor in a state_dict.

_LAST_SEEN = "last_observation_"
_NOT_CONTINUED = (
    "These rows do not continue what `follow` saw last, and do not all begin episodes. Pass it "
    "every rollout of the same envs, in order, from their reset on. Rollouts of several workers "
    "need ('collector', 'traj_ids'): without those, put a clone of the bonus on each env."
)


class Carried:
    """The state of the episodes under way, with one row for each env.

    Between :meth:`resume` and :meth:`pause`, the rows are those of the rollout that is followed.

    Attributes:
        tensors: by name, each ``[rows, ...]``.
    """

    def __init__(self) -> None:
        self.tensors: State = {}
        self._waiting: dict[int, State] = {}  # The rows of other workers' unfinished episodes.

    def keep(self, state: State) -> None:
        """Keep ``state``: in place where it fits, so that a compiled step sees it."""
        for name, value in state.items():
            old = self.tensors.get(name)
            if old is not None and (old.shape, old.device) == (value.shape, value.device):
                old.copy_(value)
            else:
                with torch.inference_mode(False):  # Or it could not be changed outside that mode.
                    self.tensors[name] = value.detach().clone().contiguous()

    def move(self, function: Callable[[Tensor], Tensor]) -> None:
        """Go to the device that ``function`` moves a module to, and keep the dtypes."""
        self.tensors |= {name: x.to(function(x[:0]).device) for name, x in self.tensors.items()}

    def unbroken_pieces(self, steps: TensorDictBase, done: Tensor) -> list[TensorDictBase]:
        """Cut time where a collector has put another worker's steps after an unfinished episode."""
        episode = optional_flag(steps, EPISODE_KEY)
        if episode is None or torch.compiler.is_compiling() or steps.shape[-1] < 2:
            return [steps]
        known = [*self._waiting, *self.tensors.get("episode", episode.new_zeros(0)).tolist()]
        is_under_way = torch.isin(episode[..., 1:], episode.new_tensor(known))
        jumps = (episode.diff(dim=-1) != 0) & (~done.reshape(steps.shape)[..., :-1] | is_under_way)
        cuts = (jumps.reshape(-1, jumps.shape[-1]).any(0).nonzero().flatten() + 1).tolist()
        edges = itertools.pairwise([0, *cuts, steps.shape[-1]])
        return [steps[..., start:stop].copy() for start, stop in edges] if cuts else [steps]

    def resume(self, rows: Rows, seen: Observation = None, after: Observation = None) -> Tensor:
        """Take up the episodes of a rollout's rows, and return which rows begin a new one.

        Given the observations before and after each step, it refuses steps that do not begin where
        the last ended.
        """
        episode, is_init = (optional_flag(rows.steps, key) for key in (EPISODE_KEY, "is_init"))
        if episode is not None and "episode" in self.tensors and not torch.compiler.is_compiling():
            self._take_up(episode[:, 0].tolist(), is_init)
        restarted = self._restarted(rows, is_init, seen)
        if seen is not None:
            starts = torch.cat([restarted.unsqueeze(1), rows.starts[:, 1:]], dim=1)
            for place, (x, y) in enumerate(zip(tensors_in(seen), tensors_in(after), strict=True)):
                earlier = self.tensors.get(f"{_LAST_SEEN}{place}")
                earlier = earlier if earlier is not None and len(earlier) == len(x) else x[:, 0]
                is_same = (delay(y, earlier) == x).reshape(*starts.shape, -1).all(2)
                check((is_same | starts).all(), _NOT_CONTINUED)
        return restarted

    def pause(self, rows: Rows, states: State, after: Observation = None) -> None:
        """Keep the last of a rollout's ``[B, T]`` states and next observations."""
        steps = {"ended": rows.done, **states}
        if after is not None:
            steps |= {f"{_LAST_SEEN}{place}": x for place, x in enumerate(tensors_in(after))}
        if (episode := optional_flag(rows.steps, EPISODE_KEY)) is not None:
            steps["episode"] = episode
        self.keep({name: value[:, -1] for name, value in steps.items()})

    def _take_up(self, wanted: list[int], is_init: Tensor | None) -> None:
        """Hold these episodes, and let any others that are under way wait."""
        held, waiting = self.tensors, self._waiting
        had, ended = held["episode"].tolist(), held["ended"].tolist()
        if len(had) == len(wanted) and all(
            new == old or (is_over and new not in waiting and new not in had)
            for old, new, is_over in zip(had, wanted, ended, strict=True)
        ):
            return
        for row, number in enumerate(had):
            if not ended[row]:
                waiting[number] = {name: value[row].clone() for name, value in held.items()}
        is_new = [number not in waiting for number in wanted]
        if is_init is not None:
            check((is_init[:, 0] | ~is_init.new_tensor(is_new)).all(), _NOT_CONTINUED)
        # A row that has "ended" restarts, whatever else it holds.
        fresh = {name: x[0] for name, x in held.items()} | {"ended": held["ended"].new_ones(())}
        own = [waiting.pop(number, fresh) for number in wanted]
        self.keep({name: torch.stack([row[name] for row in own]) for name in held})

    def _restarted(self, rows: Rows, is_init: Tensor | None, seen: Observation) -> Tensor:
        ended = self.tensors.get("ended")
        if ended is not None and len(ended) == len(rows.done):
            if is_init is None:
                return ended
            if seen is None or f"{_LAST_SEEN}0" not in self.tensors:
                return is_init[:, 0] | ended
            # A collector with `set_truncated` marks each rollout's end as done, and then goes on.
            differ = [
                (self.tensors[f"{_LAST_SEEN}{place}"] != x[:, 0]).reshape(len(x), -1).any(1)
                for place, x in enumerate(tensors_in(seen))
            ]
            return is_init[:, 0] | (ended & torch.stack(differ).any(0))
        if is_init is not None:
            check(is_init[:, 0].all(), _NOT_CONTINUED)
        elif ended is not None:
            raise ValueError(_NOT_CONTINUED)
        return torch.ones_like(rows.done[:, 0])
