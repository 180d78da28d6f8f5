"""DQN's networks, for one task and for several, and its actor."""

import copy
import math
from collections.abc import Sequence
from typing import Any, Literal, Self, cast

import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn
from torchrl.data import Composite, TensorSpec

from trl_explore.functional.choices import boltzmann, epsilon_greedy, only_legal
from trl_explore.modules.actions import with_mask_key
from trl_explore.modules.encoders import (
    NATURE_LAYERS,
    ConvEncoder,
    Layers,
    default_encoder,
    learned_encoder,
)
from trl_explore.modules.head import mlp, width_of


class QNetwork(nn.Module):
    """An encoder, then ReLU layers, then one value for each action.

    Args:
        encoder: maps observations with any leading dimensions to ``encoder.out_features`` floats.
        num_actions: the number of discrete actions.
        hidden_sizes: the widths of the layers between.
        action_mask_key: where an env marks its legal actions, if it does. The mask is then the
            network's last argument, and an illegal action is valued at ``-inf``.

    Example:
        >>> from trl_explore.modules import FlatEncoder
        >>> QNetwork(FlatEncoder((4,)), 2)(torch.zeros(3, 4)).shape
        torch.Size([3, 2])
    """

    def __init__(
        self,
        encoder: nn.Module,
        num_actions: int,
        hidden_sizes: Sequence[int] = (128, 128),
        *,
        action_mask_key: NestedKey | None = None,
    ) -> None:
        super().__init__()
        self.encoder, self.head = encoder, mlp(width_of(encoder), hidden_sizes, num_actions)
        self.action_mask_key = action_mask_key

    def forward(self, *state: Tensor) -> Tensor:
        if self.action_mask_key is None:
            return self.head(self.encoder(*state)).float()
        return only_legal(self.head(self.encoder(*state[:-1])).float(), state[-1])


class QActor(TensorDictModuleBase):
    """Act on a feed-forward Q-network: epsilon-greedy, Boltzmann, or both.

    With chance ``epsilon`` any action is taken. Otherwise it is the best, with ties broken at
    random, or given a ``temperature`` one drawn in proportion to ``exp(Q / temperature)``. An
    action valued at ``-inf`` is never taken. It explores whatever TorchRL's exploration type is.
    Both settings are buffers: change them in place, and compiled and graphed actors follow.

    Args:
        network: maps ``in_keys`` to each action's value. It is shared and not copied.
        epsilon: one number, or one for each env.
        temperature: likewise. Higher is more random.
        in_keys: the network's arguments, apart from its action mask.
        action_key: where the action goes.
        one_hot: whether the env takes one-hot actions, as TorchRL's ``GymEnv`` does by default.

    Example:
        >>> from trl_explore.envs import Labyrinth
        >>> from trl_explore.modules import FlatEncoder
        >>> actor = QActor(QNetwork(FlatEncoder((4,)), 4), temperature=0.5)
        >>> Labyrinth(num_envs=8).rollout(3, actor)["action"].shape
        torch.Size([8, 3])
    """

    epsilon: Tensor
    temperature: Tensor | None

    def __init__(
        self,
        network: nn.Module,
        epsilon: float | Tensor = 0.0,
        temperature: float | Tensor | None = None,
        *,
        in_keys: Sequence[NestedKey] = ("observation",),
        action_key: NestedKey = "action",
        one_hot: bool = False,
    ) -> None:
        super().__init__()
        self.network, self.one_hot = network, one_hot
        self.in_keys, self.out_keys = with_mask_key(in_keys, network), [action_key]
        device = next(network.parameters()).device
        for name, value, most in (("epsilon", epsilon, 1), ("temperature", temperature, torch.inf)):
            if value is not None:
                value = torch.as_tensor(value).to(device, torch.float32, copy=True)
                if not ((value >= 0) & (value <= most)).all():
                    raise ValueError(f"{name} must lie between 0 and {most}, got {value.tolist()}.")
            self.register_buffer(name, value)

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        values = self.network(*(tensordict[key] for key in self.in_keys))
        if self.temperature is None:
            action = epsilon_greedy(values, self.epsilon)
        else:
            explore = torch.rand(values.shape[:-1], device=values.device) < self.epsilon
            drawn = boltzmann(values, self.temperature)
            action = torch.where(explore, epsilon_greedy(values, 1.0), drawn)
        if self.one_hot:
            action = nn.functional.one_hot(action, values.shape[-1])
        return tensordict.set(self.out_keys[0], action)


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
        layers: Layers | None = NATURE_LAYERS,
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


def _input_block(spec: TensorSpec, size: int, layers: Layers | None) -> tuple[nn.Module, int]:
    if isinstance(spec, Composite):
        return nn.Sequential(learned_encoder(spec, size, layers=layers), nn.ReLU()), size
    encoder = default_encoder(spec, None, layers)
    if isinstance(encoder, ConvEncoder):
        return encoder, encoder.out_features
    linear = nn.Linear(encoder.out_features, size)
    return nn.Sequential(_Unpad(spec.shape), encoder, linear, nn.ReLU()), size


@torch.no_grad()
def _init_xavier(network: Any, gain: float, skip: Sequence[nn.Module] = ()) -> None:
    skipped = set(nn.ModuleList(skip).modules())
    for layer in network.modules():
        if isinstance(layer, nn.Linear | nn.Conv2d) and layer not in skipped:
            nn.init.xavier_uniform_(layer.weight, gain)
