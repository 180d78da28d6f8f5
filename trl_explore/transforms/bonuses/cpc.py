"""Curiosity from contrastive predictive coding."""

from typing import Any, Self

from torch import Tensor, nn

from trl_explore.functional.statistics import info_nce
from trl_explore.modules import CPCPredictor
from trl_explore.transforms.bonuses.base import IntrinsicReward
from trl_explore.transforms.bonuses.core import BonusStep
from trl_explore.transforms.networks import Sized, Sizes, embed, over_std
from trl_explore.transforms.normalizers import State


class CPCReward(IntrinsicReward):
    """Reward the error in CPC's prediction of the next embedding.

    The raw bonus is ``1 - cos(prediction, z')``, from 0 to 2. InfoNCE itself would make a step's
    reward depend on the rest of its batch. ``loss_cpc`` is that InfoNCE, against the batch's other
    next embeddings. It trains the encoder too, and ``cpc_accuracy`` is logged.

    The state, ``<out_key>_state``, is CPC's context. Replay stores it at each window's start and
    rescores the window from there.

    Args:
        encoder: any module that maps ``[N, *observation]`` to ``[N, D]``. It runs in eval mode.
        predictor: keeps the context. With a ``temperature``, as ``from_env`` gives it, the cosine
            that is rewarded is the one that is trained.
        **options: those of :class:`IntrinsicReward`. The default normaliser divides by the spread.

    Example:
        >>> from trl_explore.envs import Labyrinth
        >>> env = Labyrinth(num_envs=2)
        >>> env = env.append_transform(CPCReward.from_env(env))
        >>> env.rollout(5)["next", "intrinsic_reward"].shape
        torch.Size([2, 5, 1])
    """

    loss_keys = ("loss_cpc", "cpc_accuracy")
    default_sizes = Sizes(embedding_size=32)

    def __init__(self, encoder: nn.Module, predictor: CPCPredictor, **options: Any) -> None:
        super().__init__(**over_std(options))
        self.encoder, self.predictor = encoder, predictor

    @classmethod
    def from_sizes(cls, sized: Sized, *, temperature: float | None = 0.1, **options: Any) -> Self:
        predictor = CPCPredictor(
            sized.width, sized.actions, sized.hidden_size, temperature=temperature
        )
        return cls(sized.encoder, predictor, **options)

    def initial_state(self) -> State:
        return {"state": self.scale.new_zeros(self.predictor.gru.hidden_size)}

    def encode(self, observation: Tensor, action: Tensor, next_observation: Tensor) -> State:
        leading = action.shape[: action.ndim - len(self.predictor.actions.shape)]
        before, after = (embed(self.encoder, o, leading) for o in (observation, next_observation))
        return {"input": self.predictor.embed(before, action), "target": after}

    def training_inputs(self, values: list[Tensor], valid: Tensor) -> State:
        return {"valid": valid}

    def step(self, inputs: State, state: State) -> BonusStep:
        return self._compare(self.predictor.gru(inputs["input"], state["state"]), inputs)

    def scan(self, inputs: State, state: State, starts: Tensor) -> BonusStep:
        contexts = self.predictor.gru.scan(inputs["input"], state["state"], starts)
        return self._compare(contexts, inputs)

    def _compare(self, context: Tensor, inputs: State) -> BonusStep:
        shape, terms = context.shape[:-1], {}
        queries, keys = self.predictor.queries_and_keys(context, inputs["target"])
        if "valid" in inputs:
            loss, hit = info_nce(queries, keys, inputs["valid"].flatten())
            terms = {"loss_cpc": loss.view(shape), "cpc_accuracy": hit.view(shape)}
        error = 1 - nn.functional.cosine_similarity(queries.detach().float(), keys.detach())
        return BonusStep(error.view(shape), terms, {"state": context})
