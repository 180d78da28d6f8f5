"""One encoder for an observation with several entries."""

from collections.abc import Mapping
from typing import cast

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from trl_explore.functional.nested import entry_at
from trl_explore.functional.precision import at_least_float32
from trl_explore.modules.specs import Path


class JoinedEncoder(nn.Module):
    """Encode each entry of a TensorDict with its own network, and concatenate the results.

    Args:
        encoders: each entry's encoder, with ``out_features``, by the entry's nested key. One
            under ``()`` gets the whole observation.
        out_features: if given, a ReLU and a linear layer of this width follow.

    Example:
        >>> from tensordict import TensorDict
        >>> from trl_explore.modules import FlatEncoder
        >>> encoders = {("goal",): FlatEncoder((2,)), ("room",): FlatEncoder((), classes=3)}
        >>> JoinedEncoder(encoders)(TensorDict(goal=torch.zeros(2), room=torch.tensor(1)))
        tensor([0., 0., 0., 1., 0.])
    """

    def __init__(self, encoders: Mapping[Path, nn.Module], out_features: int | None = None) -> None:
        super().__init__()
        # A list, since an entry's name may be one that a module cannot have.
        self.paths, self.entries = list(encoders), nn.ModuleList(encoders.values())
        width = sum(cast(int, encoder.out_features) for encoder in self.entries)
        self.out_features = out_features or width
        self.mix = nn.Sequential(
            *([nn.ReLU(), nn.Linear(width, out_features)] if out_features else [])
        )

    def forward(self, observation: TensorDictBase) -> Tensor:
        pairs = zip(self.paths, self.entries, strict=True)
        return self.mix(
            torch.cat(
                [at_least_float32(encoder(entry_at(observation, x))) for x, encoder in pairs], -1
            )
        )
