"""ALE's own vector env alone, taking random actions on all cores.

Arguments: turns a burst, the game's ROM, the number of games, and the steps in a turn.
"""

import os
import sys

import ale_py

from benchmarks.contenders.turns import Turns


def main() -> None:
    turns, (rom, games, steps) = Turns(int(sys.argv[1]), untimed_turns=1), sys.argv[2:]
    env = ale_py.AtariVectorEnv(rom, int(games), num_threads=os.cpu_count() or 1, stack_num=1)
    env.reset()
    while True:
        for _ in range(int(steps)):
            env.step(env.action_space.sample())
        turns.turn_done()


if __name__ == "__main__":
    main()
