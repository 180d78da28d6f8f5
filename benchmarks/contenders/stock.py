"""The algorithm from stock TorchRL parts.

Arguments: turns a burst, device, GRU back end, methods to compile.
"""

import sys

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, SliceSampler, TensorDictReplayBuffer, Unbounded
from torchrl.envs import Compose, InitTracker, TensorDictPrimer, TransformedEnv
from torchrl.modules import GRUModule, set_recurrent_mode

from benchmarks.contenders import shared
from benchmarks.contenders.meter import Meter
from benchmarks.contenders.shared import ENVS, HIDDEN, LENGTH, Learner, Recurrent, epsilon_greedy
from trl_explore.envs import Labyrinth
from trl_explore.runs.resources import keep_freed_memory


class StockLearner(Learner):
    def __init__(self, device: str, backend: str) -> None:
        self.backend = backend
        super().__init__(device)

    def make_gru(self, name: str) -> nn.Module:
        state = f"{name}_state"
        keys = {"in_keys": ["input", state, "is_init"], "out_keys": ["output", ("next", state)]}
        return GRUModule(32, HIDDEN, recurrent_backend=self.backend, **keys)

    def run(self, net: Recurrent, inputs: Tensor, state: Tensor | None, starts: Tensor) -> Tensor:
        # At `is_init`, GRUModule restarts from the state stored with that step.
        stored = inputs.new_zeros(*starts.shape, 1, HIDDEN)
        if state is not None:
            stored[:, 0, 0] = state * ~starts[:, :1]
        values = {"input": inputs, net.gru.in_keys[1]: stored, "is_init": starts.unsqueeze(-1)}
        with set_recurrent_mode(True):
            return net.gru(TensorDict(values, starts.shape))["output"]

    def act(self, step: TensorDictBase) -> TensorDictBase:
        observation, goes_on = step["observation"], ~step["is_init"]
        error = (step["prediction"] - observation).square().mean(-1, keepdim=True)
        reward = self.total_reward(-torch.ones_like(error), error) * goes_on
        step["input"] = self.q.input(torch.cat([observation, step["prev_action"], reward], -1))
        step["action"] = epsilon_greedy(self.q.q_values(self.q.gru(step)["output"]))
        one_hot = step["next", "prev_action"] = nn.functional.one_hot(step["action"], 4).float()
        step["input"] = self.predictor.input(torch.cat([observation, one_hot], -1))
        step["next", "prediction"] = self.predictor.prediction(self.predictor.gru(step)["output"])
        return step


def main() -> None:
    meter, device = Meter(int(sys.argv[1])), sys.argv[2]
    keep_freed_memory()
    learner = StockLearner(device, backend=sys.argv[3])
    learner.compile(*sys.argv[4:])
    shapes = {"q_state": (1, HIDDEN), "predictor_state": (1, HIDDEN)}
    shapes |= {"prediction": (4,), "prev_action": (4,)}  # type: ignore[dict-item]
    primers = {key: Unbounded(shape, device=device) for key, shape in shapes.items()}
    transforms = Compose(InitTracker(), TensorDictPrimer(primers, expand_specs=True))
    collector = Collector(
        TransformedEnv(Labyrinth(4, ENVS, device=device), transforms),
        learner.act,
        frames_per_batch=ENVS * shared.STEPS_PER_UPDATE,
        trust_policy=True,
        track_traj_ids=False,
        use_buffers=False,
        return_same_td=device == "cpu",
        auto_register_policy_transforms=False,
    )
    buffer = TensorDictReplayBuffer(
        storage=LazyTensorStorage(shared.CAPACITY, ndim=2, device=device),
        # One trajectory per env, so that windows span episodes as R2D2's do.
        sampler=SliceSampler(slice_len=LENGTH, traj_key="env", truncated_key=None),
        batch_size=shared.BATCH * LENGTH,
    )
    env_numbers = torch.arange(ENVS, device=device)[:, None].repeat(1, shared.STEPS_PER_UPDATE)
    keys = ["observation", "action", ("next", "reward"), ("next", "done")]

    for turn, rollout in enumerate(collector, start=1):
        buffer.extend(rollout.select(*keys).set("env", env_numbers))
        if turn * rollout.numel() >= shared.WARMUP:
            batch = buffer.sample().reshape(shared.BATCH, LENGTH)
            observation, action, reward, done = (batch[key] for key in keys)
            meter.timed("update", learner.update)(observation, action, reward[..., 0], done[..., 0])
            meter.turn_done()


if __name__ == "__main__":
    main()
