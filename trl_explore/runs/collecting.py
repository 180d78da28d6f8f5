"""TorchRL's collector, as our loops use it."""

import math

from torchrl.collectors import Collector
from torchrl.envs import EnvBase

from trl_explore.runs.compile.accelerator import Step


class LeanCollector(Collector):
    """A collector of ``[num_envs, steps]`` rollouts, without the extras that cost time.

    It ends on the whole rollout that reaches ``total_frames``, or with None never.
    """

    def __init__(
        self, env: EnvBase, policy: Step, steps: int, total_frames: int | None = None
    ) -> None:
        frames = env.batch_size.numel() * steps
        super().__init__(
            env,
            policy,
            frames_per_batch=frames,
            total_frames=-1 if total_frames is None else math.ceil(total_frames / frames) * frames,
            # Told no device, it would move each step to the env's. On CUDA, one adds waits.
            device=env.device if env.device.type == "cpu" else None,
            trust_policy=True,
            track_traj_ids=False,
            use_buffers=False,
            # Each rollout is new anyway, so this only spares a copy. On CUDA it would add streams.
            return_same_td=env.device.type == "cpu",
            auto_register_policy_transforms=False,
        )
