"""Count-based bonuses."""

from collections.abc import Callable
from typing import Any, ClassVar, Literal

from tensordict import NestedKey
from torch import Tensor
from torchrl.data import TensorSpec
from torchrl.envs import EnvBase

from trl_explore.functional.counts import count_visits, first_of_each
from trl_explore.modules.specs import most_values
from trl_explore.transforms.bonuses.core import Option
from trl_explore.transforms.bonuses.episodic import COUNT_OPTIONS, EpisodicReward
from trl_explore.transforms.keys import next_key
from trl_explore.transforms.normalizers import State

Keys = Literal["view", "cells", "utterance"] | Callable[[Tensor], Tensor]


class EpisodicCountReward(EpisodicReward):
    """Reward what has seldom been seen in this episode (Kovač et al. 2023, arXiv:2307.07871).

    The next observation gives a set of keys. With ``N(k)`` the episode's earlier steps whose set
    held ``k``, the raw bonus is ``sum_k coefficient / (N(k) + 1)^exponent``. An episode's first
    observation is not counted. It has no weights and no default normaliser. Replay keeps the whole
    raw bonus as the episodic factor.

    Args:
        keys: ``"view"`` is the whole observation. ``"cells"`` is each distinct vector along its
            last dimension, wherever that is in view. ``"utterance"`` is the view of the entry
            ``"utterance"``. A function maps ``[N, *observation]`` to ``K`` keys each, as
            ``[N, K, D]``, or to one, as ``[N]`` or ``[N, D]``.
        exponent: 0.5 is the classic bonus, and 50 rewards first visits only.
        coefficient: a new key's reward. The paper divides it by the rollout's length; we do not.
        tanh: if given, the raw bonus is ``tanh * tanh(sum)``.
        lifelong: count in one table that all envs share and no reset clears.
        **options: those of :class:`EpisodicReward`. A lifelong table's default capacity is 2^22.

    Example:
        >>> from trl_explore.envs import Labyrinth
        >>> env = Labyrinth()
        >>> rollout = env.append_transform(EpisodicCountReward.from_env(env)).rollout(3)
        >>> rollout["next", "intrinsic_reward"][0, 0]
        tensor([1.])
    """

    options: ClassVar = {
        "counted": Option(
            "what is counted", choices=("view", "cells", "utterance"), argument="keys"
        ),
        "exponent": Option("exponent of the count; 50 rewards first visits only", low=0),
        "coefficient": Option("reward for something new, before any tanh"),
        "tanh": Option("the reward is this times tanh of the sum", above=0),
        "lifelong": Option("count in one table that all envs share and no reset clears"),
        **COUNT_OPTIONS,
    }
    loss_keys = ()
    is_factor_alone = True

    def __init__(
        self,
        keys: Keys = "view",
        *,
        exponent: float = 0.5,
        coefficient: float = 1.0,
        tanh: float | None = None,
        lifelong: bool = False,
        **options: Any,
    ) -> None:
        if not callable(keys) and keys not in ("view", "cells", "utterance"):
            raise ValueError(f"keys must be view, cells, utterance or a function, got {keys!r}.")
        if keys == "utterance":
            options.setdefault("observation_key", "utterance")
        if lifelong and options.get("capacity") is None:
            options["capacity"] = 2**22
        super().__init__(**options)
        self.keys, self.exponent, self.coefficient = keys, exponent, coefficient
        self.tanh, self.lifelong = tanh, lifelong

    def _check_env(self, env: EnvBase) -> None:
        super()._check_env(env)
        shape = self._observation_spec(env).shape
        if self.keys == "cells" and len(shape) < 2:
            raise ValueError(
                f"keys='cells' needs a grid, but {self.observation_key!r} is {list(shape)}."
            )

    def most_entries(self, spec: TensorSpec, steps: int) -> int:
        if callable(self.keys):
            keys = self.keys(spec.zero((1,)))
            return steps * (keys.shape[1] if keys.ndim > 2 else 1)
        if self.keys == "cells":
            return min(steps * spec.shape[:-1].numel(), most_values(spec, spec.shape[-1]))
        return steps

    @property
    def read_keys(self) -> list[NestedKey]:
        return [next_key(self.observation_key)]

    def initial_memory(self) -> State:
        return {} if self.lifelong else {"counts": super().initial_memory()["counts"]}

    def lasting_memory(self) -> State:
        return {"counts": super().initial_memory()["counts"].unsqueeze(0)} if self.lifelong else {}

    def _hashes_of(self, seen: Tensor) -> Tensor:
        """Return the hashes of ``[B, T, K]`` keys."""
        if callable(self.keys):
            keys = self.keys(seen.flatten(0, 1))
            each = keys.shape[1] if keys.ndim > 2 else 1
            return self.hashed(keys.reshape(*seen.shape[:2], each, -1))
        if self.keys == "cells":
            return self.hashed(seen.reshape(*seen.shape[:2], -1, seen.shape[-1]))
        return self.hashed_whole(seen).unsqueeze(2)

    def remember(
        self, values: list[Tensor], starts: Tensor | None, valid: Tensor | None, memory: State
    ) -> Tensor:
        hashes = self._hashes_of(values[0])
        rows, steps, each = hashes.shape[:3]
        counted = first_of_each(hashes)
        counted = counted if valid is None else counted & valid.unsqueeze(-1)
        if self.lifelong:  # One stream, in the order that an env would give: step by step.
            stream = [part.transpose(0, 1).flatten(0, 2).unsqueeze(0) for part in (hashes, counted)]
            counts = count_visits(memory["counts"], stream[0], stream[1], None)
            counts = counts.view(steps, rows, each).transpose(0, 1)
            # Counts stop short of the largest int32, where they would wrap around.
            slots = (stream[0] % self.store.size).transpose(1, 2)
            memory["counts"].scatter_(2, slots, memory["counts"].gather(2, slots).clamp(max=2**30))
        else:
            episodes = None if starts is None else starts.cumsum(1).repeat_interleave(each, dim=1)
            counts = count_visits(
                memory["counts"], hashes.flatten(1, 2), counted.flatten(1), episodes
            )
            counts = counts.view(rows, steps, each)
        total = self.coefficient * ((counts + 1.0) ** -self.exponent * counted).sum(-1)
        return total if self.tanh is None else self.tanh * total.tanh()
