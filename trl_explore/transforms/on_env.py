"""A bonus's life on an env: its checks, specs, resets and steps."""

from contextvars import ContextVar
from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor
from torchrl.data import Composite, Unbounded

from trl_explore.transforms.keys import key_parts, require, specs_of
from trl_explore.transforms.placement import ReadsTransitions

# Finding a transform's parent attaches clones of the earlier ones, which need no second look.
_checking = ContextVar("checking", default=False)


class ScoresSteps(ReadsTransitions):
    """TorchRL's hooks, for a transform whose step is one function of tensors.

    Attributes:
        expected_shapes: the shape of each key in the env that the networks were sized for.
    """

    observation_key: NestedKey
    expected_shapes: dict[NestedKey, torch.Size]

    def score_step(self, *tensors: Tensor) -> dict[NestedKey, Tensor]:
        raise NotImplementedError

    def _step_keys(self) -> list[NestedKey]:
        """Where the arguments of :meth:`score_step` are."""
        raise NotImplementedError

    def _outputs_at_reset(self) -> dict[NestedKey, Tensor]:
        raise NotImplementedError

    @property
    def is_on_an_env(self) -> bool:
        try:
            return self.container is not None
        except ValueError:  # TorchRL's answer when it is on a replay buffer.
            return False

    def set_container(self, container: Any) -> None:
        super().set_container(container)
        if self.is_on_an_env and not _checking.get():
            token = _checking.set(True)
            try:
                self._check_env(self.parent)
            finally:
                _checking.reset(token)
                self.empty_cache()

    def _check_env(self, env: Any) -> None:
        keys = (self.observation_key, self.action_key)
        for key, spec in zip(keys, specs_of(env, *keys), strict=True):
            if spec.shape != self.expected_shapes.get(key, spec.shape):
                raise ValueError(
                    f"{type(self).__name__} was made for {key!r} of shape "
                    f"{list(self.expected_shapes[key])}, but this env's is {list(spec.shape)}."
                )
        for parts in map(key_parts, self._step_keys()):
            if parts[0] == "next":
                require(env.full_observation_spec, parts[1:] if parts[2:] else parts[1], self)

    @torch.no_grad()
    def _step(self, tensordict: TensorDictBase, next_tensordict: TensorDictBase) -> TensorDictBase:
        envs = tensordict.batch_size

        def read(key: NestedKey) -> Tensor:
            if key == self.action_key:
                value = self._policy_action(tensordict)
            elif key_parts(key)[0] == "next":
                value = require(next_tensordict, key[1:], self)
            else:
                value = require(tensordict, key, self)
            return value if len(envs) == 1 else value.reshape(-1, *value.shape[len(envs) :])

        for key, value in self.score_step(*map(read, self._step_keys())).items():
            shaped = value if len(envs) == 1 else value.reshape(*envs, *value.shape[1:])
            next_tensordict.set(key, shaped)
        return next_tensordict

    def _reset(self, tensordict: TensorDictBase, reset: TensorDictBase) -> TensorDictBase:
        if tensordict.get("_reset", None) is None:
            self._check_nothing_later_rewrites(self.observation_key, self.action_key)
            self._check_weights_are_the_learners()
        # In a partial reset, the env keeps these values only in the rows that restart.
        for key, value in self._outputs_at_reset().items():
            reset.set(key, value.detach().expand(*reset.batch_size, *value.shape).clone())
        return reset

    def transform_output_spec(self, output_spec: Composite) -> Composite:
        output_spec = output_spec.clone()
        # As a reward spec, a second key would make `env.reward_key` raise.
        spec = output_spec["full_observation_spec"]
        require(spec, self.observation_key, self)
        for key, value in self._outputs_at_reset().items():
            if any(key in part.keys(True) for part in output_spec.values()):
                raise ValueError(f"The env already has {key!r}. Give the bonus another out_key.")
            spec[key] = Unbounded((*spec.shape, *value.shape), spec.device, value.dtype)
        return output_spec
