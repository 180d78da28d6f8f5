"""What each bonus does on four small probes. It takes under a minute.

python benchmarks/behaviour.py
python benchmarks/behaviour.py mine:MyBonus   # prints your own class's row

The world is a ring of 16 places, each shown as a fixed random vector. An agent walks round it for
32 steps. At place 0 it may also watch a TV, which shows fresh noise at every step.
"""

import argparse
import pkgutil
import sys
from pathlib import Path
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor
from torchrl.data import Categorical, Unbounded

sys.path[0] = str(Path(__file__).parents[1])

from benchmarks import records
from trl_explore.envs.batched import SpecsOnly
from trl_explore.integrations import BonusLearner
from trl_explore.transforms import IntrinsicReward
from trl_explore.transforms.bonuses import BONUSES

_PLACES, _STEPS, _WIDTH, _ROWS = 16, 32, 8, 8
_BACK, _FORWARD, _WATCH = range(3)
# These read a peer's actions, or the length of a step.
GENERAL = {name: x for name, x in BONUSES.items() if not (x.reads_policy or x.reads_elapsed)}


def episodes(looks: Tensor, first: Tensor, actions: Tensor) -> TensorDict:
    """Return ``[B, T]`` steps from each row's ``first`` place. The last entries are the screen."""
    moves = torch.tensor([-1, 1, 0])[actions]
    places = torch.cat([first.unsqueeze(1), moves], 1).cumsum(1) % _PLACES
    is_on = (places == 0) & torch.cat([actions[:, :1] < 0, actions == _WATCH], 1)
    screen = is_on.unsqueeze(2) * torch.randn(*places.shape, _WIDTH)
    seen, time = torch.cat([looks[places], screen], 2), torch.arange(actions.shape[1])
    is_last, is_first = (time.eq(x).expand_as(actions).unsqueeze(2) for x in (time[-1], 0))
    after = {"observation": seen[:, 1:], "done": is_last, "reward": torch.zeros(is_last.shape)}
    steps = {"observation": seen[:, :-1], "action": actions, "is_init": is_first, "next": after}
    return TensorDict(steps, actions.shape).clone()


def probe(kind: type[IntrinsicReward], seed: int = 0, rounds: int = 150) -> dict[str, float]:
    """Return four ratios of the raw bonus. Each is explained in ``docs/choosing.md``."""
    torch.manual_seed(seed)
    env = SpecsOnly(_ROWS, Unbounded(2 * _WIDTH), Categorical(3), "cpu")
    bonus, looks = kind.from_env(env), torch.randn(_PLACES, _WIDTH)
    learner = BonusLearner(bonus)

    def score(scorer: IntrinsicReward, first: int, action: int, steps: int = _STEPS) -> Tensor:
        played = episodes(looks, torch.full((_ROWS,), first), torch.full((_ROWS, steps), action))
        raw = scorer.follow(played)["next", scorer.raw_key].mean(0).flatten()
        return raw.exp() if kind is BONUSES["maxinfo"] else raw  # Its raw bonus is a logarithm.

    def train(times: int) -> None:
        for _ in range(times):
            first, actions = torch.randint(_PLACES, (_ROWS,)), torch.randint(3, (_ROWS, _STEPS))
            first[0], actions[0, : _STEPS // 2] = 0, _WATCH
            learner.fit(bonus.follow(episodes(looks, first, actions)))

    train(1)  # So that any statistics have begun.
    new = slice(_PLACES - 1)  # The first lap, short of the return to its start.
    untrained = score(bonus.for_evaluation(), 0, _FORWARD)[new].mean()
    train(rounds)
    laps, again = (score(scorer, 0, _FORWARD) for scorer in [bonus.for_evaluation()] * 2)
    watching, first_lap = (
        score(bonus.for_evaluation(), 0, _WATCH)[_PLACES:].mean(),
        laps[new].mean(),
    )
    ratios = {"revisit": laps[_PLACES:].mean(), "reset": again[new].mean(), "tv": watching}
    figures = {name: float(value / first_lap) for name, value in ratios.items()}
    return figures | {"trained": float(first_lap / untrained)}


def behaviour() -> str:
    rows = [
        [f"`{name}`", *(f"{x[key]:.2f}" for key in ("revisit", "reset", "trained", "tv"))]
        for name, x in records.load("behaviour")["bonuses"].items()
    ]
    header = ["`bonus=`", "on a revisit", "after a reset", "after training", "at a noisy TV"]
    return records.markdown(header, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("own", nargs="*", help="your own bonuses, as module:Class")
    torch.set_num_threads(1)
    own: dict[str, Any] = {name: pkgutil.resolve_name(name) for name in parser.parse_args().own}
    figures = {}
    for name, kind in (own or GENERAL).items():
        seeds = [probe(kind, seed) for seed in range(3)]
        figures[name] = {key: sorted(x[key] for x in seeds)[1] for key in seeds[0]}
        print(name, {key: round(value, 2) for key, value in figures[name].items()})
    if not own:
        records.save("behaviour", {"bonuses": figures})


if __name__ == "__main__":
    main()
