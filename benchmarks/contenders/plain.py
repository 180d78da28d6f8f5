"""A plain PyTorch loop on ``nn.GRU``. Arguments: turns a burst, device, methods to compile.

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

    def act(self, observation: Tensor, previous: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        state = _step(self.q, torch.cat([observation, previous], -1), state)
        return epsilon_greedy(self.q.q_values(state)), state

    def score(
        self, observation: Tensor, action: Tensor, reward: Tensor, after: Tensor, state: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the next step's previous action and reward, and the predictor's state."""
        one_hot = nn.functional.one_hot(action, 4).float()
        state = _step(self.predictor, torch.cat([observation, one_hot], -1), state)
        error = (self.predictor.prediction(state) - after).square().mean(-1)
        return torch.cat([one_hot, self.total_reward(reward, error)[:, None]], -1), state


def _step(net: Recurrent, inputs: Tensor, state: Tensor) -> Tensor:
    """Take one step as a cell, which is faster than ``nn.GRU`` and breaks no graph."""
    gru = net.gru
    weights = (gru.weight_ih_l0, gru.weight_hh_l0, gru.bias_ih_l0, gru.bias_hh_l0)
    return torch.gru_cell(net.input(inputs), state, *weights)


def main() -> None:
    meter, device = Meter(int(sys.argv[1])), sys.argv[2]
    keep_freed_memory()
    env, learner = Labyrinth(4, ENVS, device=device), PlainLearner(device)
    learner.compile(*sys.argv[3:])
    steps = shared.CAPACITY // ENVS
    observation = env.reset()["observation"]
    columns = [
        torch.zeros(steps, ENVS, *shape, dtype=dtype, device=device)
        for shape, dtype in (((4,), None), ((), torch.long), ((), None), ((), torch.bool))
    ]
    q_state, predictor_state = (torch.zeros(ENVS, HIDDEN, device=device) for _ in range(2))
    previous = torch.zeros(ENVS, 5, device=device)

    for time in itertools.count():
        with torch.no_grad():
            action, q_state = learner.act(observation, previous, q_state)
            step = env._step({"action": action})
            reward, done, after = step["reward"][:, 0], step["done"][:, 0], step["observation"]
            for column, value in zip(columns, (observation, action, reward, done), strict=True):
                column[time % steps] = value
            previous, predictor_state = learner.score(
                observation, action, reward, after, predictor_state
            )
            observation = after
            if done.any():
                observation = env._restart(done)["observation"]
                previous[done] = q_state[done] = predictor_state[done] = 0

        if time * ENVS >= shared.WARMUP and time % shared.STEPS_PER_UPDATE == 0:
            shape = (shared.BATCH, 1)
            first = torch.randint(max(0, time + 1 - steps), time + 2 - LENGTH, shape, device=device)
            times = (first + torch.arange(LENGTH, device=device)) % steps
            envs = torch.randint(ENVS, shape, device=device)
            meter.timed("update", learner.update)(*(column[times, envs] for column in columns))
            meter.turn_done()


if __name__ == "__main__":
    main()
