"""Where replay reaches into TorchRL's private names. Tests fail here when TorchRL moves them."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torchrl.data.replay_buffers import (
    Sampler,
    Storage,
    TensorDictPrioritizedReplayBuffer,
    TensorDictReplayBuffer,
    Writer,
)

from trl_explore.data.files import open_replacement


class TreelessPrioritizedBuffer(TensorDictPrioritizedReplayBuffer):
    """TorchRL's prioritized buffer with a sampler of our choice.

    The stock constructor takes no sampler, and builds one that needs TorchRL's C++ extension.
    """

    def __init__(self, storage: Storage, sampler: Sampler, writer: Writer, **options: Any) -> None:
        self._sync = True  # Makes the parent's methods defer to the plain TensorDict buffer.
        TensorDictReplayBuffer.__init__(
            self, storage=storage, sampler=sampler, writer=writer, collate_fn=_unchanged, **options
        )

    def write(self, data: Any) -> Tensor:
        """Pass data through the inverse transforms to the writer, under the buffer's locks."""
        return self._extend(self._transform.inv(data) if len(self._transform) else data)

    def transformed(self, data: Any) -> Any:
        """Apply the buffer's transforms, as sampling does."""
        return self._transform(data)


class SavedAsStateDict:
    """Give a storage, sampler or writer the ``dumps`` and ``loads`` that its buffer calls."""

    state_dict: Any
    load_state_dict: Any

    def dumps(self, path: Path) -> None:
        with open_replacement(Path(path).with_suffix(".pt")) as file:
            torch.save(self.state_dict(), file)

    def loads(self, path: Path) -> None:
        file = Path(path).with_suffix(".pt")
        self.load_state_dict(torch.load(file, map_location="cpu", mmap=True, weights_only=True))


def generator_of(part: Sampler | TensorDictReplayBuffer) -> torch.Generator | None:
    """Return the generator that the buffer was given."""
    return part._rng


def _unchanged(batch: Any) -> Any:
    return batch
