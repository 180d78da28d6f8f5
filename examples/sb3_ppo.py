"""Stable-Baselines3's PPO on MountainCarContinuous, where alone it learns to stand still.

python examples/sb3_ppo.py
python examples/sb3_ppo.py --bonus none    # the control
"""

import argparse

from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from trl_explore.integrations import VecBonus

TASK = "MountainCarContinuous-v0"


def main(bonus: str = "rnd", frames: int = 200_000, seed: int = 0, scale: float = 1.0) -> float:
    env = make_vec_env(TASK, n_envs=16, seed=seed)
    if bonus != "none":
        # The one line that adds a bonus. It fades, or wandering would earn as much as the goal.
        env = VecBonus(env, bonus, scale=scale, final_scale=0.0, decay_frames=frames // 2)
    model = PPO(
        "MlpPolicy", env, learning_rate=2e-3, n_steps=128, batch_size=256, seed=seed, device="cpu"
    )
    model.learn(frames)
    score = float(evaluate_policy(model, make_vec_env(TASK, 16, seed=seed + 1000), 16)[0])
    print(f"Return {score:.1f} after {model.num_timesteps:,} frames.")
    return score


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bonus", default="rnd")
    parser.add_argument("--frames", type=int, default=200_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--scale", type=float, default=1.0)
    main(**vars(parser.parse_args()))
