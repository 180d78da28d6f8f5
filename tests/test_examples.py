import runpy
from pathlib import Path

EXAMPLES = Path(__file__).parents[1] / "examples"


def test_stock_ppo_learns_with_a_bonus():
    script = runpy.run_path(EXAMPLES / "bonus_in_stock_ppo.py")
    after = script["rollout"]["next"]
    assert script["returns"][-1] > 2 * script["returns"][0]
    assert (after["total_reward"] > after["reward"]).all()


def test_a_new_bonus_trains():
    errors = runpy.run_path(EXAMPLES / "new_bonus.py", run_name="__main__")["errors"]
    assert errors[-1] < errors[0] / 2
