"""From a policy's outputs to each head's action, log-probability and entropy."""

import itertools
import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn
from torchrl.data import Binary, Categorical, MultiCategorical, OneHot, TensorSpec

from trl_explore.modules.encoders import one_hot_columns, one_hot_sizes

Gates = Mapping[int, tuple[int, int]]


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

    def __init__(self, shape: Sequence[int], *, log_std: float = 0.0) -> None:
        super().__init__()
        self.shape, self.in_features = tuple(shape), math.prod(shape)
        self.log_std = nn.Parameter(torch.full((self.in_features,), float(log_std)))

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

    def mask(self, action: Tensor) -> Tensor:
        return self.log_std.new_ones(*action.shape[: action.ndim - len(self.shape)], 1)


def heads_for(spec: TensorSpec, gates: Gates | None = None) -> CategoricalHeads | GaussianHead:
    """Return the heads for one env's action spec."""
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
