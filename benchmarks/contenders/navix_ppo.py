"""NAVIX's PPO on its own MiniGrid, all in one JAX program, with its own two small MLPs.

It sees the same 7x7 view as ours. An episode scores 1 if it reached the goal. Arguments: turns a
burst, and `racing.ppo_settings`.
"""

import json
import sys
from typing import Any

import jax
import navix
import numpy as np
from navix.agents import PPO, ActorCritic, PPOHparams
from navix.environments.environment import Environment

from benchmarks.contenders.turns import Turns


class Start(PPO):
    """Its ``train`` only returns the first state, so that the updates can be taken one by one."""

    def update(self, state: Any, _: Any) -> tuple[Any, dict]:
        return state, {}


def flat_view(state: Any) -> jax.Array:
    return navix.observations.symbolic_first_person(state).ravel()


def main() -> None:
    turns, settings = Turns(int(sys.argv[1]), untimed_turns=1), json.loads(sys.argv[2])
    size, hparams = settings.pop("size"), PPOHparams(anneal_lr=False, **settings["hparams"])
    env: Environment = navix.make(
        f"Navix-DoorKey-Random-{size}x{size}-v0",
        max_steps=10 * size**2,
        observation_fn=flat_view,
        observation_space=navix.spaces.Discrete.create(256, (7 * 7 * 3,), np.uint8),
    )
    parts = {"hparams": hparams, "network": ActorCritic(len(env.action_set)), "env": env}
    state = jax.jit(lambda key: Start(**parts).train(key)[0])(jax.random.PRNGKey(settings["seed"]))
    update = jax.jit(lambda state: PPO(**parts).update(state, None))
    while True:
        state, logs = jax.block_until_ready(update(state))
        turns.returns.extend(np.asarray(logs["returns"])[np.asarray(logs["done_mask"])] > 0)
        turns.turn_done()


if __name__ == "__main__":
    main()
