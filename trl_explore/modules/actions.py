"""Actions: as a network's inputs, and from a policy's outputs."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, cast

import torch
from tensordict import NestedKey
from torch import Tensor, nn
from torchrl.data import (
    Binary,
    Bounded,
    Categorical,
    Composite,
    MultiCategorical,
    OneHot,
    TensorSpec,
)

from trl_explore.modules.flat import FlatEncoder, one_hot_columns
from trl_explore.modules.specs import (
    MixedActionSpec,
    entries_of,
    index_classes,
    middle_and_reach,
    one_hot_sizes,
)

Gates = Mapping[int, tuple[int, int]]

NEVER = -1e9  # An illegal action's logit. It is finite, so it adds 0 to the entropy, and not NaN.
_RARE = 0.2  # The barrier acts below this share of the uniform probability.


class ActionEncoder(FlatEncoder):
    """Give index actions as one-hot vectors, and one-hot ones as they are.

    Continuous ones are clipped to their bounds, as the env clips them. Otherwise a bonus would
    reward a size that has no effect.

    Args:
        spec: the action spec of one env, without batch dimensions.
        rescale: whether continuous actions with finite bounds are mapped to [-1, 1].
    """

    def __init__(self, spec: TensorSpec, *, rescale: bool = False) -> None:
        classes = index_classes(spec)
        super().__init__(spec.shape, classes=classes)
        # The widths of the one-hot groups in the output. Empty for continuous actions.
        self.sizes: list[int] = []
        if isinstance(spec, OneHot):
            self.sizes = one_hot_sizes(spec)
        elif classes is not None:
            self.sizes = [classes] if isinstance(classes, int) else list(classes)
        self.sizes *= self.out_features // max(1, sum(self.sizes))
        self.bounds: Tensor | None
        bounds = None
        if isinstance(spec, Bounded) and spec.dtype.is_floating_point:
            bounds = torch.stack([spec.space.low, spec.space.high]).reshape(2, -1).float()
        self.register_buffer("bounds", bounds, persistent=False)
        self.rescale = rescale

    def forward(self, value: Tensor) -> Tensor:
        flat = super().forward(value)
        if self.bounds is None:
            return flat
        low, high = self.bounds[0], self.bounds[1]
        flat = flat.clamp(low, high)
        if self.rescale:
            middle, reach = middle_and_reach(low, high)
            flat = (flat - middle) / reach
        return flat

    def error(self, prediction: Tensor, encoded: Tensor) -> Tensor:
        """Return the cross-entropy of logits, summed over heads, or else the mean squared error."""
        if not self.sizes:
            return (prediction - encoded).square().mean(-1)
        logs = [head.log_softmax(-1) for head in prediction.split(self.sizes, -1)]
        return -(torch.cat(logs, dim=-1) * encoded).sum(-1)


class CompositeActionEncoder(ActionEncoder):
    """Encode each entry of a TensorDict of actions, and concatenate them. Their errors add up."""

    def __init__(self, spec: Composite) -> None:
        nn.Module.__init__(self)
        entries = entries_of(spec)
        self.paths, self.parts = list(entries), nn.ModuleList(map(ActionEncoder, entries.values()))
        self.widths = [cast(int, part.out_features) for part in self.parts]
        self.shape, self.classes, self.sizes, self.bounds = (), None, [], None
        self.out_features = sum(self.widths)

    def forward(self, value: Any) -> Tensor:
        return torch.cat(
            [x(value[path]) for path, x in zip(self.paths, self.parts, strict=True)], -1
        )

    def error(self, prediction: Tensor, encoded: Tensor) -> Tensor:
        pieces = (x.split(self.widths, -1) for x in (prediction, encoded))
        parts: Any = self.parts
        return torch.stack([x.error(*own) for x, *own in zip(parts, *pieces, strict=True)]).sum(0)


class MixedActionEncoder(CompositeActionEncoder):
    """Give the choices of a :class:`MixedActionSpec` as one-hot vectors, before its floats."""

    def __init__(self, spec: MixedActionSpec) -> None:
        self.count = count = len(spec.sizes)
        low, high = spec.space.low[count:], spec.space.high[count:]
        floats = Bounded(low, high, low.shape, spec.device)
        super().__init__(Composite(choices=MultiCategorical(spec.sizes), floats=floats))
        self.shape = tuple(spec.shape)

    def forward(self, value: Tensor) -> Tensor:
        choices, floats = value[..., : self.count].round(), value[..., self.count :]
        return super().forward({("choices",): choices, ("floats",): floats})


def action_encoder(spec: TensorSpec) -> ActionEncoder:
    """Return the encoder for one env's action, which may be composite."""
    if isinstance(spec, MixedActionSpec):
        return MixedActionEncoder(spec)
    return CompositeActionEncoder(spec) if isinstance(spec, Composite) else ActionEncoder(spec)


class CategoricalHeads(nn.Module):
    """Independent choices, from logits laid side by side.

    Args:
        sizes: each head's number of choices. One number gives actions without a head dimension.
        gates: ``{head: (other, value)}`` says that ``head`` matters only when the action's
            ``other`` entry is ``value``, as a word does only when speaking. All heads are still
            sampled; a closed one is just not trained.
        one_hot: whether the env takes one-hot actions.

    Example:
        >>> heads = CategoricalHeads([2, 3], gates={1: (0, 1)})
        >>> heads.mask(torch.tensor([[0, 2], [1, 2]])).tolist(), len(heads.distinct_actions())
        ([[1.0, 0.0], [1.0, 1.0]], 4)
    """

    def __init__(
        self, sizes: int | Sequence[int], *, gates: Gates | None = None, one_hot: bool = False
    ) -> None:
        super().__init__()
        self.is_scalar, self.one_hot = isinstance(sizes, int), one_hot
        self.gates = dict(gates or {})
        self.sizes = [sizes] if isinstance(sizes, int) else list(sizes)
        self.in_features = sum(self.sizes)
        for head, (other, value) in self.gates.items():
            is_known = {head, other} <= set(range(len(self.sizes))) and other not in self.gates
            if not is_known or not 0 <= value < self.sizes[other]:
                raise ValueError(
                    f"The gate {head}: {(other, value)} must name two of the heads {self.sizes}, "
                    "the second ungated, and one of its values."
                )

    def indices(self, action: Tensor) -> Tensor:
        """Return the env's actions as ``[..., heads]`` integers."""
        if self.one_hot:
            return torch.stack([x.float().argmax(-1) for x in action.split(self.sizes, -1)], -1)
        return action.unsqueeze(-1) if self.is_scalar else action

    def _as_action(self, scores: Tensor) -> Tensor:
        best = torch.stack([head.argmax(-1) for head in scores.split(self.sizes, -1)], dim=-1)
        if self.one_hot:
            return one_hot_columns(best, self.sizes).long()
        return best.squeeze(-1) if self.is_scalar else best

    def sample(self, logits: Tensor) -> Tensor:
        uniform = torch.rand_like(logits).clamp(min=1e-20)
        return self._as_action(logits - (-uniform.log()).log())  # Gumbel's trick.

    def mode(self, logits: Tensor) -> Tensor:
        return self._as_action(logits)

    def log_softmax(self, logits: Tensor) -> list[Tensor]:
        return [head.log_softmax(-1) for head in logits.float().split(self.sizes, -1)]

    def log_prob(self, logits: Tensor, action: Tensor) -> Tensor:
        pairs = zip(self.log_softmax(logits), self.indices(action).long().split(1, -1), strict=True)
        return torch.cat([logs.gather(-1, index) for logs, index in pairs], dim=-1)

    def entropy(self, logits: Tensor) -> Tensor:
        return torch.stack([-(x.exp() * x).sum(-1) for x in self.log_softmax(logits)], dim=-1)

    def barrier(self, logits: Tensor) -> Tensor:
        """Return each head's mean over its legal choices of ``log(least / p)``, where positive."""
        barriers = []
        for logs in self.log_softmax(logits):
            legal = logs > NEVER / 2
            count = legal.sum(-1, keepdim=True)
            barriers.append((((_RARE / count).log() - logs).relu() * legal / count).sum(-1))
        return torch.stack(barriers, dim=-1)

    def mask(self, action: Tensor) -> Tensor:
        """Return 1 for each head that had an effect, and 0 for the others."""
        return self._open(self.indices(action))

    def _open(self, indices: Tensor) -> Tensor:
        columns = [torch.ones_like(indices[..., 0], dtype=torch.float32)] * len(self.sizes)
        for head, (other, value) in self.gates.items():
            columns[head] = (indices[..., other] == value).float()
        return torch.stack(columns, dim=-1)

    def effective(self, indices: Tensor) -> Tensor:
        """Return ``[..., heads]`` integers as one-hot vectors, with zeros for the closed heads."""
        parts = one_hot_columns(indices, self.sizes).split(self.sizes, -1)
        return torch.cat(
            [x * m for x, m in zip(parts, self._open(indices).split(1, -1), strict=True)], -1
        )

    def distinct_actions(self) -> Tensor:
        """Return every action that differs in its effect, as :meth:`effective` gives them."""
        every = torch.tensor(list(itertools.product(*map(range, self.sizes))))
        return self.effective(every).unique(dim=0)


class GaussianHead(nn.Module):
    """One head of continuous actions. The policy gives the mean, and the spread is a weight.

    Actions are not squashed, so the env must clip them to its bounds, as ours do.
    """

    def __init__(self, shape: Sequence[int]) -> None:
        super().__init__()
        self.shape, self.in_features = tuple(shape), math.prod(shape)
        self.log_std = nn.Parameter(torch.zeros(self.in_features))

    def sample(self, mean: Tensor) -> Tensor:
        return self.mode(mean + self.log_std.exp() * torch.randn_like(mean))

    def mode(self, mean: Tensor) -> Tensor:
        return mean.reshape(*mean.shape[:-1], *self.shape)

    def log_prob(self, mean: Tensor, action: Tensor) -> Tensor:
        z = (action.reshape(mean.shape).float() - mean) / self.log_std.exp()
        return (-0.5 * (z.square() + math.log(2 * math.pi)) - self.log_std).sum(-1, keepdim=True)

    def entropy(self, mean: Tensor) -> Tensor:
        return (
            (self.log_std + 0.5 * math.log(2 * math.pi * math.e)).sum().expand(*mean.shape[:-1], 1)
        )

    def barrier(self, mean: Tensor) -> Tensor:
        """Return zeros, since a Gaussian's entropy is a log barrier already."""
        return mean.new_zeros(*mean.shape[:-1], 1)

    def mask(self, action: Tensor) -> Tensor:
        return self.log_std.new_ones(*action.shape[: action.ndim - len(self.shape)], 1)


@torch.no_grad()
def limit_std(network: nn.Module, most: float) -> None:
    """Lower the spreads of a network's Gaussian heads to ``most``.

    Clipped actions gain nothing from a wider one, but an entropy bonus would widen it for ever.
    """
    for head in network.modules():
        if isinstance(head, GaussianHead):
            head.log_std.clamp_(max=math.log(most))


class MixedHeads(nn.Module):
    """A head for each choice of a :class:`MixedActionSpec`, and last a Gaussian for its floats."""

    def __init__(self, spec: MixedActionSpec) -> None:
        super().__init__()
        self.choices = CategoricalHeads(spec.sizes)
        self.floats = GaussianHead((spec.shape[0] - len(spec.sizes),))
        self._widths = [self.choices.in_features, self.floats.in_features]
        self._counts = [len(spec.sizes), self.floats.in_features]
        self.in_features = sum(self._widths)

    def _of_both(self, method: str, logits: Tensor | None, action: Tensor | None = None) -> Tensor:
        given = ((logits, self._widths), (action, self._counts))
        first, second = zip(
            *(x.split(sizes, -1) for x, sizes in given if x is not None), strict=True
        )
        results = getattr(self.choices, method)(*first), getattr(self.floats, method)(*second)
        return torch.cat([result.float() for result in results], -1)

    def sample(self, logits: Tensor) -> Tensor:
        return self._of_both("sample", logits)

    def mode(self, logits: Tensor) -> Tensor:
        return self._of_both("mode", logits)

    def log_prob(self, logits: Tensor, action: Tensor) -> Tensor:
        return self._of_both("log_prob", logits, action)

    def entropy(self, logits: Tensor) -> Tensor:
        return self._of_both("entropy", logits)

    def barrier(self, logits: Tensor) -> Tensor:
        return self._of_both("barrier", logits)

    def mask(self, action: Tensor) -> Tensor:
        return self._of_both("mask", None, action)


Heads = CategoricalHeads | GaussianHead | MixedHeads


def heads_for(spec: TensorSpec, gates: Gates | None = None) -> Heads:
    """Return the heads for one env's action spec."""
    if isinstance(spec, MixedActionSpec):
        return MixedHeads(spec)
    if spec.dtype.is_floating_point and not isinstance(spec, OneHot | Categorical):
        return GaussianHead(spec.shape)
    if isinstance(spec, OneHot) and len(spec.shape) == 1:
        sizes = one_hot_sizes(spec)
        return CategoricalHeads(sizes, gates=gates, one_hot=True)
    if isinstance(spec, Categorical) and len(spec.shape) <= 1:
        if isinstance(spec, MultiCategorical):
            return CategoricalHeads(spec.nvec.flatten().tolist(), gates=gates)
        choices = 2 if isinstance(spec, Binary) else int(spec.n)
        return CategoricalHeads([choices] * spec.shape[0] if spec.shape else choices, gates=gates)
    raise ValueError(f"Actions in {spec} are not supported: use indices, one-hots or floats.")


def with_mask_key(in_keys: Sequence[NestedKey], network: nn.Module) -> list[NestedKey]:
    """Return ``in_keys``, followed by the network's ``action_mask_key`` if it has one."""
    key = getattr(network, "action_mask_key", None)
    return [*in_keys, *([] if key is None or key in in_keys else [key])]
