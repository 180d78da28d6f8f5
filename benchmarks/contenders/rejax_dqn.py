"""rejax's DQN, whose whole loop is one JAX program, with our recipe's sizes and update ratio.

Its CartPole is gymnax's, inside that program, and its targets are 1-step. Argument: turns a burst.
"""

import sys
from typing import Any

import jax
from flax import linen
from gymnax.environments import CartPole
from rejax import DQN
from rejax.networks import DiscreteQNetwork, EpsilonGreedyPolicy

from benchmarks.contenders.meter import Meter
from trl_explore.recipes.cli.launch import load_config


class OneFlag(CartPole):
    """rejax expects the one flag of an older gymnax, where there are now two."""

    def step(self, *arguments: Any) -> tuple:
        *outcome, terminated, truncated, info = super().step(*arguments)
        return *outcome, terminated | truncated, info


def main() -> None:
    meter, cfg = Meter(int(sys.argv[1]), untimed_turns=20), load_config("dqn")
    learner, envs = cfg.learner, cfg.env.num_envs
    # Its own maker takes no hidden sizes.
    agent = EpsilonGreedyPolicy(DiscreteQNetwork)(
        hidden_layer_sizes=tuple(cfg.network.hidden_sizes), action_dim=2, activation=linen.relu
    )
    model = DQN.create(
        env=OneFlag(),
        num_envs=envs,
        num_epochs=round(envs / learner.frames_per_update),
        learning_rate=learner.lr,
        gamma=learner.gamma,
        buffer_size=cfg.replay.capacity,
        fill_buffer=cfg.replay.warmup_frames,
        batch_size=cfg.replay.batch_size,
        target_update_freq=round(learner.target_every * learner.frames_per_update),
    ).replace(agent=agent)

    def turn(state: Any) -> Any:
        steps = cfg.actor.steps_per_turn
        return jax.lax.fori_loop(0, steps, lambda _, x: model.train_iteration(x), state)

    compiled, state = jax.jit(turn, donate_argnums=0), model.init_state(jax.random.PRNGKey(0))
    state = jax.tree.map(lambda x: jax.numpy.array(x, copy=True), state)  # Each is donated once.
    while True:
        state = jax.block_until_ready(compiled(state))
        meter.turn_done()


if __name__ == "__main__":
    main()
