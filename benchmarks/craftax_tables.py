"""The tables of Craftax-Classic in `docs/benchmarks.md`."""

from benchmarks.learning_tables import runs_of, scores
from benchmarks.records import markdown
from trl_explore.envs.adapters.crafter import ACHIEVEMENTS

_MOST_REWARD = 22
_AGENTS = {"craftax": "Dreamer, `model=tiles`", "craftax_ppo": "PPO"}
_REPLAYS = {
    "craftax_short": "Dreamer, `replay=curious`",
    "craftax_short_uniform": "Dreamer, `replay=uniform`",
}


def craftax_scores() -> str:
    rows = []
    for name, agent in (_AGENTS | _REPLAYS).items():
        runs = runs_of(name)
        steps = f"{runs[0]['summary']['frames'] / 1e6:.1f}M"
        rewards = (x["summary"]["eval_return_mean"] / _MOST_REWARD for x in runs)
        reward = ", ".join(f"{x:.1%}" for x in rewards)
        rows.append([agent, steps, scores(runs, "eval_crafter_score", 1), reward])
    return markdown(["agent", "steps", "score", "reward"], rows)


def craftax_achievements() -> str:
    agents = [runs_of(name) for name in _AGENTS]
    rates = {key: x for key, x in agents[0][0]["summary"].items() if ACHIEVEMENTS in key}
    rows = [
        [key.partition(ACHIEVEMENTS)[2].replace("_", " "), *(scores(x, key, 1) for x in agents)]
        for key in sorted(rates, key=lambda key: -rates[key])
    ]
    return markdown(["achievement", "Dreamer, % of episodes", "PPO"], rows)
