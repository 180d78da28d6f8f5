"""A vector env that was made with Gymnasium, as a TorchRL env."""

from typing import Any

from gymnasium.vector import VectorEnv

from trl_explore.envs.adapters.gym_simulators import GymSimulators
from trl_explore.envs.adapters.vector_simulators import VectorSimulators
from trl_explore.envs.user.env import UserEnv
from trl_explore.envs.user.simulators import Simulators


class GymVectorEnv(UserEnv):
    """A :class:`UserEnv` whose observations keep their dtypes, and whose actions keep their units.

    It gives the same transitions under each of Gymnasium's auto-reset modes: an episode's last step
    holds its true last observation, and no step leads into a reset.

    Args:
        env: the vector env. See :class:`VectorSimulators`.
        **options: others of :class:`UserEnv`, such as ``joint_actions``, ``seed`` and ``device``.

    Example:
        >>> GymVectorEnv.from_id("CartPole-v1", num_envs=2).rollout(5)["observation"].shape
        torch.Size([2, 5, 4])
    """

    def __init__(self, env: VectorEnv | Simulators, **options: Any) -> None:
        simulators = env if isinstance(env, Simulators) else VectorSimulators(env, action_mask=None)
        super().__init__(simulators, read_as="array", rescale_actions=False, **options)

    @classmethod
    def from_id(
        cls, env_id: str, num_envs: int = 1, *, max_steps: int | None = None, **options: Any
    ) -> "GymVectorEnv":
        """Make ``num_envs`` copies of a registered env, or of ``"module:Name-v0"``.

        Observations that are dictionaries or tuples are flattened into one vector, but MiniGrid's
        become its symbolic view. ``max_steps`` replaces the env's own time limit.
        """
        copies = GymSimulators(
            env_id, num_envs, max_steps=max_steps, action_mask=None, flatten=True
        )
        return cls(copies, **options)
