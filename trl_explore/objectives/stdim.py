"""Spatiotemporal DeepInfoMax."""

from typing import Any, Self

from tensordict import TensorDictBase
from torch import Tensor, nn

from trl_explore.functional.statistics import info_nce
from trl_explore.objectives.common import Reduction
from trl_explore.objectives.encoder import EncoderLoss
from trl_explore.transforms.keys import next_key
from trl_explore.transforms.networks import Sized


class STDIMLoss(EncoderLoss):
    """Pick out each patch of a later frame (Anand et al. 2019, arXiv:1906.08226).

    At every position of a local feature map, two queries must find the later frame's features among
    those of the batch's other pairs at that position. ``loss_stdim_global`` asks with an affine map
    of the whole embedding, and ``loss_stdim_local`` with one of the earlier frame's features there.
    Each is InfoNCE, averaged over positions, and ``ln N`` at chance. ``stdim_global_accuracy`` and
    ``stdim_local_accuracy`` stay low where most patches are background.

    It reads ``"observation"`` and ``("next", "observation")``.

    Args:
        encoder: any module that maps ``[N, *observation]`` to ``[N, D]``.
        embedding_size: ``D``.
        local_layer: the name of the ``Conv2d`` whose output is the map. By default it is the last
            but one. In an encoder with none it is the first ``Linear``, as one position.
        reduction: ``"mean"``, ``"sum"``, or ``"none"`` for one loss a pair.

    Example:
        >>> from trl_explore.envs import Atari
        >>> game = Atari("Pong", num_envs=2)
        >>> losses = STDIMLoss.from_env(game)(game.rollout(4))
        >>> (losses["loss_stdim_global"] + losses["loss_stdim_local"]).backward()
    """

    def __init__(
        self,
        encoder: nn.Module,
        embedding_size: int,
        *,
        local_layer: str | None = None,
        reduction: Reduction = "mean",
    ) -> None:
        name, layer = _find_layer(encoder, local_layer)
        channels = len(layer.weight)
        super().__init__(
            encoder,
            reduction,
            from_global=nn.Linear(embedding_size, channels),
            from_local=nn.Linear(channels, channels),
        )
        self.local_layer, self._tap = name, _Tap()

    @classmethod
    def _from_sizes(cls, sized: Sized, **options: Any) -> Self:
        return cls(sized.encoder, sized.width, **options)

    def _returns(self) -> list[str]:
        return [x for n in ("global", "local") for x in (f"loss_stdim_{n}", f"stdim_{n}_accuracy")]

    def forward(self, batch: TensorDictBase) -> TensorDictBase:
        key, valid = self.tensor_keys.observation, self._valid(batch)
        embedding, local = self._encode(self._rows(batch, key))
        # A compiler drops the layers that only this call's embedding would need.
        _, later = self._encode(self._rows(batch, next_key(key)))
        return self._results(batch, valid, **self.terms(embedding, local, later, valid))

    def terms(
        self, embedding: Tensor, local: Tensor, later: Tensor, valid: Tensor | None = None
    ) -> dict[str, Tensor]:
        """Return each pair's metrics, from ``[N, D]`` embeddings and two ``[N, C, ...]`` maps."""
        if len(local) != len(embedding):
            raise ValueError(
                f"{self.local_layer} gives {len(local)} maps for {len(embedding)} observations. "
                "Name a local_layer that gives one each."
            )
        local, later = (
            maps.reshape(*maps.shape[:2], -1).permute(2, 0, 1).contiguous()
            for maps in (local, later)
        )
        queries = {
            "global": self.heads.from_global(embedding).expand_as(later),
            "local": self.heads.from_local(local),
        }
        terms: dict[str, Tensor] = {}
        for name, query in queries.items():
            loss, hit = info_nce(query, later, valid)
            terms |= {f"loss_stdim_{name}": loss.mean(0), f"stdim_{name}_accuracy": hit.mean(0)}
        return terms

    def _encode(self, observations: Tensor) -> tuple[Tensor, Tensor]:
        """Return the embedding and the map. The layer is tapped for this call alone."""
        path, _, name = self.local_layer.rpartition(".")
        parent, tap = self.encoder.get_submodule(path), self._tap
        layer = getattr(parent, name)
        maps: list[Tensor] = []
        tap.taken = (layer, maps)
        setattr(parent, name, tap)
        try:
            return self.encoder(observations), maps[0]
        finally:
            setattr(parent, name, layer)
            tap.taken = ()


class _Tap(nn.Module):
    """Stands in for a layer, and keeps its output. Adding a hook would break a compiled graph."""

    taken: Any = ()

    def forward(self, inputs: Tensor) -> Tensor:
        layer, outputs = self.taken
        outputs.append(layer(inputs))
        return outputs[-1].clone()  # The next layer may work in place.


def _find_layer(encoder: nn.Module, name: str | None) -> tuple[str, nn.Conv2d | nn.Linear]:
    layers = {
        n: x for n, x in encoder.named_modules() if n and isinstance(x, nn.Conv2d | nn.Linear)
    }
    convolutions = [n for n, layer in layers.items() if isinstance(layer, nn.Conv2d)]
    if name is None:
        name = next(iter(convolutions[-2:] or layers), None)
    if name is None or name not in layers:
        raise ValueError(
            f"ST-DIM reads a Conv2d or a Linear inside the encoder. local_layer is {name!r}, and "
            f"the encoder has {list(layers)}."
        )
    return name, layers[name]
