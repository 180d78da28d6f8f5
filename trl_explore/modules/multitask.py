"""One Q-network for several tasks."""

import copy
import math
from collections.abc import Sequence
from typing import Any, Literal, Self, cast

import torch
from torch import Tensor, nn
from torchrl.data import Composite, TensorSpec

from trl_explore.functional.choices import only_legal
from trl_explore.modules.embeddings import learned_encoder
from trl_explore.modules.encoders import NATURE_LAYERS, default_encoder
from trl_explore.modules.specs import is_image_spec


class MultiTaskQNetwork(nn.Module):
    """``Q_m(s) = head_m(shared(input_m(s)))`` (D'Eramo et al., ICLR 2020).

    The output is as wide as the largest task's. An action that a row's task lacks is valued at
    ``-inf``, so no maximum or actor takes it.

    Args:
        inputs: each task's private input block. All give the same width.
        shared: the middle, which all tasks share.
        heads: each task's private head, with one output for each of its actions.

    Attributes:
        action_mask_key: where the env marks its legal actions, if it does.

    Example:
        >>> from torchrl.data import Unbounded
        >>> network = MultiTaskQNetwork.from_specs([Unbounded(4), Unbounded(6)], [2, 3])
        >>> network(torch.zeros(3, 6), task=torch.tensor([1, 1, 0])).isfinite().sum(1)
        tensor([3, 3, 2])
    """

    action_mask_key: str | None = None

    def __init__(
        self, inputs: Sequence[nn.Module], shared: nn.Module, heads: Sequence[nn.Module]
    ) -> None:
        if not inputs or len(inputs) != len(heads):
            raise ValueError(f"Got {len(inputs)} input blocks for {len(heads)} heads.")
        super().__init__()
        self.inputs, self.shared, self.heads = nn.ModuleList(inputs), shared, nn.ModuleList(heads)

    @classmethod
    def from_specs(
        cls,
        observation_specs: Sequence[TensorSpec],
        num_actions: Sequence[int],
        *,
        input_size: int = 80,
        shared_sizes: Sequence[int] = (80, 80),
        activation: Literal["sigmoid", "relu"] = "sigmoid",
        layers: Sequence[Sequence[int]] = NATURE_LAYERS,
        share: bool = True,
        encoders: Sequence[nn.Module] | None = None,
    ) -> Self:
        """Build the paper's network. It reads observations as ``TaskBatch`` pads them.

        Args:
            observation_specs: each task's own, without batch dimensions.
            num_actions: each task's.
            input_size: the width of a vector's private layer.
            shared_sizes: the widths of the shared layers.
            activation: what follows the last of them. The others have ReLUs.
            layers: an image's private convolutions.
            share: with False, each task has a middle of its own, which is the control.
            encoders: each task's own, with ``out_features``, in place of the default input blocks.
                Their weights are left as they are.
        """
        if not shared_sizes or activation not in ("sigmoid", "relu"):
            raise ValueError(
                f"Need shared_sizes, and 'sigmoid' or 'relu'; got {shared_sizes}, {activation!r}."
            )
        if encoders is None:
            blocks = [_input_block(spec, input_size, layers) for spec in observation_specs]
        else:
            pairs = zip(observation_specs, encoders, strict=True)
            blocks = [
                (nn.Sequential(_Unpad(x.shape), y), cast(int, y.out_features)) for x, y in pairs
            ]
        inputs, widths = [block for block, _ in blocks], [width for _, width in blocks]
        for spec, width in zip(observation_specs, widths, strict=True):
            if width != widths[0]:
                raise ValueError(
                    f"Observations of {list(observation_specs[0].shape)} give {widths[0]} features "
                    f"and those of {list(spec.shape)} give {width}, so they cannot share a network."
                )
        middle = nn.Sequential()
        for before, after in zip([widths[0], *shared_sizes], shared_sizes, strict=False):
            middle.extend([nn.Linear(before, after), nn.ReLU()])
        if activation == "sigmoid":
            middle[-1] = nn.Sigmoid()
        if not share:
            inputs = [nn.Sequential(block, copy.deepcopy(middle)) for block in inputs]
        heads = [nn.Linear(shared_sizes[-1], count) for count in num_actions]
        network = cls(inputs, middle if share else nn.Identity(), heads)
        _init_xavier(network, nn.init.calculate_gain("relu"), encoders or ())
        _init_xavier(network.heads, 1.0)
        return network

    def forward(
        self, observation: Tensor, task: Tensor | None = None, mask: Tensor | None = None
    ) -> Tensor:
        """Return ``[N, A]`` values.

        Args:
            observation: ``[N, ...]``.
            task: ``[N]``, in any order. Every input block then sees every row. Without it, row
                ``i`` is of task ``i % M``, as in a ``TaskBatch``, and no work is wasted.
            mask: ``[N, A]``, the legal actions. Without a ``task`` it may come second.
        """
        if task is not None and task.dtype == torch.bool:
            task, mask = None, task
        count = len(self.heads)
        if task is None and len(observation) % count:
            raise ValueError(f"{len(observation)} rows are not {count} tasks in turn: pass `task`.")
        rows = [observation[m::count] if task is None else observation for m in range(count)]
        features = [block(own) for block, own in zip(self.inputs, rows, strict=True)]
        middle = self.shared(torch.cat(features)).chunk(count)
        values = [head(own).float() for head, own in zip(self.heads, middle, strict=True)]
        width = max(own.shape[1] for own in values)
        padded = torch.stack(
            [nn.functional.pad(x, (0, width - x.shape[1]), value=-math.inf) for x in values], dim=1
        )
        if task is None:
            return only_legal(padded.flatten(0, 1), mask)
        return only_legal(padded.gather(1, task.view(-1, 1, 1).expand(-1, 1, width))[:, 0], mask)


class _Unpad(nn.Module):
    """Take one task's observation back out of ``[N, ...]`` rows."""

    def __init__(self, shape: Sequence[int]) -> None:
        super().__init__()
        self.shape = tuple(shape)

    def forward(self, rows: Tensor) -> Tensor:
        if not isinstance(rows, Tensor):  # A composite observation is never padded.
            return rows
        return rows.reshape(len(rows), -1)[:, : math.prod(self.shape)].reshape(-1, *self.shape)


def _input_block(
    spec: TensorSpec, size: int, layers: Sequence[Sequence[int]]
) -> tuple[nn.Module, int]:
    if isinstance(spec, Composite):
        return nn.Sequential(learned_encoder(spec, size, layers=layers), nn.ReLU()), size
    encoder = default_encoder(spec, None, layers)
    if is_image_spec(spec):
        return encoder, encoder.out_features
    linear = nn.Linear(encoder.out_features, size)
    return nn.Sequential(_Unpad(spec.shape), encoder, linear, nn.ReLU()), size


@torch.no_grad()
def _init_xavier(network: Any, gain: float, skip: Sequence[nn.Module] = ()) -> None:
    skipped = set(nn.ModuleList(skip).modules())
    for layer in network.modules():
        if isinstance(layer, nn.Linear | nn.Conv2d) and layer not in skipped:
            nn.init.xavier_uniform_(layer.weight, gain)
