"""Curiosity from contrastive predictive coding."""

from typing import Any, Self

from torch import Tensor, nn
from torchrl.envs import EnvBase

from trl_explore.functional import info_nce
from trl_explore.modules import CPCPredictor
from trl_explore.modules.encoders import NATURE_LAYERS, Layers
from trl_explore.transforms.bonuses.base import IntrinsicReward
from trl_explore.transforms.bonuses.step import BonusStep
from trl_explore.transforms.networks import embed, over_std, size_networks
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

    def __init__(self, encoder: nn.Module, predictor: CPCPredictor, **options: Any) -> None:
        super().__init__(**over_std(options))
        self.encoder, self.predictor = encoder, predictor

    @classmethod
    def from_env(
        cls,
        env: EnvBase,
        *,
        encoder: nn.Module | None = None,
        embedding_size: int = 32,
        hidden_size: int = 128,
        conv_layers: Layers = NATURE_LAYERS,
        temperature: float | None = 0.1,
        **options: Any,
    ) -> Self:
        """Size the networks from an env's specs."""
        sized = size_networks(env, encoder, embedding_size, hidden_size, options, conv_layers)
        predictor = CPCPredictor(sized.width, sized.actions, hidden_size, temperature=temperature)
        return cls(sized.encoder, predictor, **options).sized_for(env)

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
