"""A plain PyTorch loop on ``nn.GRU``. Arguments: turns a burst, device.

``nn.GRU`` cannot reset inside a window, so this learner lets memory run across episodes. It calls
the env's inner methods, which spares it TorchRL's bookkeeping.
"""

import itertools
import sys

import torch
from torch import Tensor, nn

from benchmarks.contenders import shared
from benchmarks.contenders.meter import Meter
from benchmarks.contenders.shared import ENVS, HIDDEN, LENGTH, Learner, Recurrent, epsilon_greedy
from trl_explore.envs import Labyrinth
from trl_explore.runs.resources import keep_freed_memory


class PlainLearner(Learner):
    def make_gru(self, name: str) -> nn.Module:
        return nn.GRU(32, HIDDEN, batch_first=True)

    def run(self, net: Recurrent, inputs: Tensor, state: Tensor | None, starts: Tensor) -> Tensor:
        return net.gru(inputs, None if state is None else state.unsqueeze(0).contiguous())[0]


def main() -> None:
    meter, device = Meter(int(sys.argv[1])), sys.argv[2]
    keep_freed_memory()
    env, learner = Labyrinth(4, ENVS, device=device), PlainLearner(device)
    q, predictor, steps = learner.q, learner.predictor, shared.CAPACITY // ENVS
    observation = env.reset()["observation"]
    columns = [
        torch.zeros(steps, ENVS, *shape, dtype=dtype, device=device)
        for shape, dtype in (((4,), None), ((), torch.long), ((), None), ((), torch.bool))
    ]
    q_state, predictor_state = torch.zeros(2, 1, ENVS, HIDDEN, device=device)
    previous = torch.zeros(ENVS, 5, device=device)

    for time in itertools.count():
        with torch.no_grad():
            _, q_state = q.gru(q.input(torch.cat([observation, previous], -1))[:, None], q_state)
            action = epsilon_greedy(q.q_values(q_state[0]))
            step = env._step({"action": action})
            reward, done, after = step["reward"][:, 0], step["done"][:, 0], step["observation"]
            for column, value in zip(columns, (observation, action, reward, done), strict=True):
                column[time % steps] = value
            one_hot = nn.functional.one_hot(action, 4).float()
            inputs = predictor.input(torch.cat([observation, one_hot], -1))
            _, predictor_state = predictor.gru(inputs[:, None], predictor_state)
            error = (predictor.prediction(predictor_state[0]) - after).square().mean(-1)
            previous = torch.cat([one_hot, learner.total_reward(reward, error)[:, None]], -1)
            observation = after
            if done.any():
                observation = env._restart(done)["observation"]
                previous[done] = q_state[0, done] = predictor_state[0, done] = 0

        if time * ENVS >= shared.WARMUP and time % shared.STEPS_PER_UPDATE == 0:
            shape = (shared.BATCH, 1)
            first = torch.randint(max(0, time + 1 - steps), time + 2 - LENGTH, shape, device=device)
            times = (first + torch.arange(LENGTH, device=device)) % steps
            envs = torch.randint(ENVS, shape, device=device)
            meter.timed("update", learner.update)(*(column[times, envs] for column in columns))
            meter.turn_done()


if __name__ == "__main__":
    main()
