"""``state_dict`` and ``load_state_dict`` for the things in a training loop that lack them."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torchrl.checkpoint import GlobalRNGState
from torchrl.collectors import Collector
from torchrl.envs import TransformedEnv

from trl_explore.runs.progress import say


class TensorState:
    """A tensor or a TensorDict, restored in place so that whatever shares it follows."""

    def __init__(self, value: Tensor | TensorDictBase) -> None:
        named = {"value": value} if isinstance(value, Tensor) else value.flatten_keys(".")
        self._tensors = {name: tensor.detach() for name, tensor in named.items()}

    def state_dict(self) -> dict[str, Tensor]:
        return self._tensors

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        for name, tensor in self._tensors.items():
            tensor.copy_(state[name])


class RandomState(GlobalRNGState):
    """The global generators, restored on a machine with any number of GPUs."""

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "threads": torch.get_num_threads()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        state = dict(state)
        if state["threads"] != torch.get_num_threads():
            say(f"For the same sums, to the last bit, the run needs threads={state['threads']}.")
        if per_gpu := state.pop("torch_cuda", [])[: torch.cuda.device_count()]:
            state["torch_cuda"] = per_gpu
        super().load_state_dict(state)


def seed_everything(seed: int) -> None:
    """Our parts take their seeds from torch. A user's env may sample from the other two."""
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)


@contextmanager
def randomness_set_aside() -> Iterator[None]:
    """Put the global generators back afterwards, so that an evaluation leaves training alone."""
    generators = GlobalRNGState()
    state = generators.state_dict()
    try:
        yield
    finally:
        generators.load_state_dict(state)


class CollectorState:
    """A collector in mid-episode: its simulators, its transforms, and what it carries.

    TorchRL's own ``state_dict`` leaves out the first and the last of these. This is the one place
    that uses the collector's private ``_carrier`` and ``_frames``.

    Attributes:
        restarted: whether the last load had to begin new episodes.
    """

    def __init__(self, collector: Collector) -> None:
        self.collector, self.env, self.restarted = collector, collector.env, False
        is_transformed = isinstance(self.env, TransformedEnv)
        self._simulators = self.env.base_env if is_transformed else self.env
        self._transforms = self.env.transform if is_transformed else torch.nn.Identity()

    def state_dict(self) -> dict[str, Any]:
        snapshot = getattr(self._simulators, "snapshot", lambda: None)
        return {
            "frames": int(self.collector._frames),
            "simulators": snapshot(),
            "transforms": self._transforms.state_dict(),
            "carried": self.collector._carrier.to_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.collector._frames = state["frames"]
        snapshot = state["simulators"]
        self.restarted = snapshot is None or not self._simulators.restore(snapshot)
        if self.restarted:
            # A seed of its own, or the run's first episodes would be played again.
            self.env.set_seed(int(torch.randint(2**61, ())) + state["frames"])
            self.collector._carrier = self.env.reset()
        else:
            self._transforms.load_state_dict(state["transforms"])
            carried = TensorDict(state["carried"], self.env.batch_size, self.env.device)
            self.collector._carrier = carried.clone()
