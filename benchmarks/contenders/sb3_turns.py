"""Timing an off-policy model with Stable-Baselines3's interface."""

from typing import Any

from benchmarks.contenders.turns import Turns


def learn_in_turns(model: Any, turns: Turns) -> None:
    train = turns.timed("update", model.train)

    def end_turn(**options: Any) -> None:
        train(**options)
        turns.turn_done()

    model.collect_rollouts = turns.timed("collect", model.collect_rollouts)
    model.train = end_turn
    model.learn(10**9)
