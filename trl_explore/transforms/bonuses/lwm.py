"""Latent-world-model curiosity."""

from typing import Any, ClassVar, Literal, Self

import torch
from torch import Tensor, nn
from torchrl.envs import EnvBase

from trl_explore.modules import ActionEncoder, FlatEncoder, default_encoder
from trl_explore.modules.dynamics import LatentPredictor
from trl_explore.modules.encoders import NATURE_LAYERS, Layers
from trl_explore.transforms.bonuses.base import IntrinsicReward
from trl_explore.transforms.bonuses.core import BonusStep, Option
from trl_explore.transforms.keys import specs_named_in
from trl_explore.transforms.networks import Sizes, embed_fixed, size_networks
from trl_explore.transforms.normalizers import MeanStdNormalizer, State


class LatentWorldModelReward(IntrinsicReward):
    """Reward the error of a recurrent model that predicts the next embedding.

    With ``z = encoder(o)``, the raw bonus is ``mean_d (z_{t+1} - prediction_t)^2`` (Ermolov and
    Sebe 2020, arXiv:2010.02302). The model remembers the episode, so its error is high where the
    agent has not been in this episode, and where it has seldom been at all. Unlike in the authors'
    code, the jump to a reset observation is neither rewarded nor trained on.

    ``loss_world_model`` trains the predictor. The encoder gets no gradient from it: train that with
    a loss of its own, such as :class:`~trl_explore.objectives.WMSELoss`, or leave it fixed.

    The state, ``<out_key>_state``, is the GRU's. Replay stores it at each window's start and
    rescores the window from there.

    Args:
        encoder: any module that maps ``[N, *observation]`` to ``[N, D]``. It is scored in eval
            mode. TorchRL leaves an attached transform in that mode, so call ``train()`` on the
            encoder's own loss if it has batch norm or dropout.
        predictor: the recurrent model.
        action_encoder: maps actions to float vectors.
        prediction: ``"real"`` predicts any embedding. For embeddings in [0, 1], ``"sigmoid"``
            squashes the prediction, and ``"binary"`` also trains it by cross-entropy, which keeps
            learning where the sigmoid saturates. The bonus is the squared error in each case.
        **options: those of :class:`IntrinsicReward`. The default normaliser is
            ``MeanStdNormalizer(momentum=0.99)``.

    Example:
        >>> from trl_explore.envs import Labyrinth
        >>> env = Labyrinth(num_envs=2)
        >>> bonus = LatentWorldModelReward.from_env(env)
        >>> env.append_transform(bonus).rollout(5)["next", "intrinsic_reward"].shape
        torch.Size([2, 5, 1])
    """

    options: ClassVar = {
        "input_size": Option("width of the predictor's input layer", low=1),
        "prediction": Option(
            "the predictor's output; the last two need observations in [0, 1]",
            choices=("real", "sigmoid", "binary"),
        ),
    }
    loss_keys = ("loss_world_model",)
    needs_encoder_loss = is_model_error = True

    def __init__(
        self,
        encoder: nn.Module,
        predictor: LatentPredictor,
        action_encoder: ActionEncoder,
        *,
        prediction: Literal["real", "sigmoid", "binary"] = "real",
        **options: Any,
    ) -> None:
        if prediction not in ("real", "sigmoid", "binary"):
            raise ValueError(f"prediction must be real, sigmoid or binary, got {prediction!r}.")
        super().__init__(**{"normalizer": MeanStdNormalizer(momentum=0.99), **options})
        self.encoder, self.predictor, self.action_encoder = encoder, predictor, action_encoder
        self.prediction = prediction

    @classmethod
    def from_env(
        cls,
        env: EnvBase,
        *,
        encoder: nn.Module | None = None,
        input_size: int = 32,
        hidden_size: int = 128,
        image_embedding_size: int = 32,
        conv_layers: Layers | None = NATURE_LAYERS,
        **options: Any,
    ) -> Self:
        """Size the networks from an env's specs.

        The default encoder is ``conv_layers`` with ``image_embedding_size`` outputs for images, and
        otherwise the flattened observation. ``input_size`` and ``hidden_size`` are the predictor's.
        """
        if encoder is None:
            spec = specs_named_in(env, options)[0]
            encoder = default_encoder(spec, image_embedding_size, conv_layers)
        sized = size_networks(env, Sizes(encoder), options)
        predictor = LatentPredictor(
            sized.width, sized.actions.out_features, input_size=input_size, hidden_size=hidden_size
        )
        return cls(encoder, predictor, sized.actions, **options).sized_for(env)

    def trained_part(self) -> nn.Module:
        return self.predictor

    def check_settings(self, env: EnvBase) -> None:
        space, flat = getattr(self._observation_spec(env), "space", None), self.encoder
        low, high = (getattr(space, side, torch.zeros(())) for side in ("low", "high"))
        is_unit = bool(low.min() >= 0 and high.max() <= 1)
        fits = isinstance(flat, FlatEncoder) and (is_unit or flat.classes)
        if self.prediction != "real" and not fits:
            raise ValueError(
                f"bonus.prediction={self.prediction} needs a vector of observations between 0 and "
                "1, and no learned encoder: use bonus.prediction=real."
            )

    def initial_state(self) -> State:
        return {"state": self.scale.new_zeros(self.predictor.gru.hidden_size)}

    def encode(self, observation: Tensor, action: Tensor, next_observation: Tensor) -> State:
        action = self.action_encoder(action)
        leading = action.shape[:-1]
        embedding, target = (
            embed_fixed(self.encoder, value, leading) for value in (observation, next_observation)
        )
        return {"input": self.predictor.embed(embedding, action), "target": target}

    def step(self, inputs: State, state: State) -> BonusStep:
        return self._compare(self.predictor.gru(inputs["input"], state["state"]), inputs["target"])

    def scan(self, inputs: State, state: State, starts: Tensor) -> BonusStep:
        states = self.predictor.gru.scan(inputs["input"], state["state"], starts)
        return self._compare(states, inputs["target"])

    def _compare(self, state: Tensor, target: Tensor) -> BonusStep:
        output = self.predictor.head(state)
        predicted = output if self.prediction == "real" else output.sigmoid()
        loss = error = (predicted - target).square().mean(-1)
        if self.prediction == "binary":
            loss = (nn.functional.softplus(output) - target * output).mean(-1)
        return BonusStep(error, {"loss_world_model": loss}, {"state": state})
