"""R2D2 with latent-world-model curiosity (Ermolov and Sebe 2020, arXiv:2010.02302).

python recipes/r2d2_curiosity.py                             # the 4x4 labyrinth
python recipes/r2d2_curiosity.py bonus=none                  # its control
python recipes/r2d2_curiosity.py env=atari env.id=Freeway
python recipes/r2d2_curiosity.py env=gym env.id=CartPole-v1
"""

import math
import time
from dataclasses import asdict
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torchrl.collectors import Collector
from torchrl.data import Categorical
from torchrl.envs import EnvBase
from torchrl.objectives import SoftUpdate

from trl_explore.data import SequenceReplayBuffer
from trl_explore.modules import (
    ConvEncoder,
    RecurrentQActor,
    RecurrentQNetwork,
    default_encoder,
    epsilon_ladder,
)
from trl_explore.modules.actors import MEMORY_KEYS
from trl_explore.objectives import IntrinsicLoss, R2D2Loss, WMSELoss
from trl_explore.recipes.configs.r2d2 import R2D2Config
from trl_explore.recipes.launch import launch
from trl_explore.recipes.parts import blame, make_bonus, make_env, make_mix, set_up
from trl_explore.runs import Optimizer, Run, SettingError, evaluate
from trl_explore.runs.resources import check_replay_fits, choose_device
from trl_explore.transforms import AgentMemory, IntrinsicReward

NAME = "r2d2_curiosity"


def make_network(cfg: R2D2Config, env: EnvBase) -> RecurrentQNetwork:
    actions, sizes = env.action_spec_unbatched, cfg.network
    if not isinstance(actions, Categorical):
        raise SettingError(
            f"env.id={cfg.env.id} has continuous actions: R2D2 needs an env with discrete ones."
        )
    with blame("network.layers"):
        spec = env.full_observation_spec_unbatched["observation"]
        encoder = default_encoder(spec, sizes.input_size, sizes.layers).to(env.device)
    sees_images = isinstance(encoder, ConvEncoder)
    if isinstance(encoder, ConvEncoder) and sizes.standardize:
        play = env.rollout(math.ceil(1024 / cfg.env.num_envs), break_when_any_done=False)
        encoder.standardize_on(play["observation"])
    return RecurrentQNetwork(
        encoder,
        actions.n,
        input_size=None if sees_images else sizes.input_size,
        hidden_size=sizes.hidden_size,
        head_size=sizes.head_size,
    ).to(env.device)


def with_agent_inputs(cfg: R2D2Config, env: EnvBase, bonus: IntrinsicReward | None) -> EnvBase:
    """The actor scores the bonus too, since the previous total reward is one of its inputs."""
    if bonus is not None:
        acting_bonus = bonus.clone()  # Shares the weights and the statistics.
        acting_bonus.update_stats = False
        env = env.append_transform(acting_bonus)
    env = env.append_transform(make_mix(cfg, bonus))
    return env.append_transform(AgentMemory(cfg.network.hidden_size, reward_key="total_reward"))


def make_buffer(
    cfg: R2D2Config, env: EnvBase, bonus: IntrinsicReward | None
) -> SequenceReplayBuffer:
    replay = cfg.replay
    device = choose_device("cpu") if replay.on_cpu or replay.memmap_dir else env.device
    buffer = SequenceReplayBuffer(
        replay.capacity,
        burn_in=replay.burn_in,
        unroll=replay.unroll,
        lookahead=cfg.learner.n_step - 1,
        batch_size=replay.batch_size,
        alpha=replay.alpha,
        beta=replay.beta,
        state_keys=[*MEMORY_KEYS, *([] if bonus is None else bonus.state_keys)],
        step_keys=["action", ("next", "reward")],
        frame_stack=getattr(cfg.env, "frame_stack", 1),
        device=device,
        memmap_dir=replay.memmap_dir,
    )
    check_replay_fits(buffer.bytes_needed(env.fake_tensordict()), device, replay.memmap_dir)
    return buffer


def train(cfg: R2D2Config) -> dict[str, Any]:
    started, fast = time.perf_counter(), set_up(cfg)
    learner, replay, device = cfg.learner, cfg.replay, fast.device

    # Env and networks.
    env = make_env(cfg, device)
    network = make_network(cfg, env)
    start_state = "stored" if learner.start_state == "stored" else "initial"
    bonus = make_bonus(cfg.bonus, cfg.encoder, env, start_state=start_state)
    env = with_agent_inputs(cfg, env, bonus)
    actor = RecurrentQActor(network, torch.ones(cfg.env.num_envs))  # Random in the warm-up.
    epsilon = epsilon_ladder(
        cfg.env.num_envs, base=cfg.actor.ladder_base, spread=cfg.actor.ladder_spread
    )
    if cfg.actor.epsilon is not None:
        epsilon.fill_(cfg.actor.epsilon)

    # Losses.
    q_loss = R2D2Loss(
        network,
        gamma=learner.gamma,
        n_step=learner.n_step,
        burn_in=replay.burn_in,
        start_state=learner.start_state,
        rescale=learner.rescale,
        max_truncations=env.max_steps and math.ceil(cfg.window / env.max_steps),
    )
    q_loss.set_keys(reward="total_reward")
    mix = make_mix(cfg, bonus).to(device)
    networks, rates = {"q_network": network}, {network: learner.lr}
    bonus_loss = encoder_loss = None
    if bonus is not None:
        networks["bonus"], rates[bonus.predictor] = bonus, cfg.bonus.lr
        bonus_loss = IntrinsicLoss(bonus, burn_in=replay.burn_in, rescore=True)
        if isinstance(bonus.encoder, ConvEncoder) and cfg.encoder.name == "wmse":
            rates[bonus.encoder] = cfg.encoder.lr
            encoder_loss = WMSELoss(bonus.encoder, max_shift=cfg.encoder.max_shift)

    def objective(batch: TensorDictBase) -> TensorDictBase:
        # One pass of the predictor gives its loss and the batch's fresh bonus.
        losses = TensorDict() if bonus_loss is None else bonus_loss(batch)
        return losses.update(q_loss(mix(batch))).set("td_error", batch["td_error"])

    optimizer = Optimizer(rates, eps=learner.adam_eps, max_grad_norm=learner.max_grad_norm)
    update = fast.update(objective, optimizer, after=SoftUpdate(q_loss, tau=learner.tau).step)
    update_encoder = encoder_loss and fast.update(encoder_loss, optimizer)

    # Collector and replay.
    buffer = make_buffer(cfg, env, bonus)
    frames_per_turn = cfg.env.num_envs * cfg.actor.steps_per_turn
    collector = Collector(
        env,
        fast.policy(actor),
        frames_per_batch=frames_per_turn,
        total_frames=math.ceil(cfg.total_frames / frames_per_turn) * frames_per_turn,
        trust_policy=True,
        track_traj_ids=False,
        use_buffers=False,
        return_same_td=False,
        auto_register_policy_transforms=False,
    )
    saved = {"optimizer": optimizer, "target_network": q_loss.target_network_params}
    run = Run(
        NAME,
        asdict(cfg),
        fast,
        networks,
        saved,
        frames_per_step=env.frames_per_step,
        started=started,
    )

    def train_encoder() -> None:
        run.log(update_encoder(buffer.sample_pairs(cfg.encoder.batch_size, cfg.encoder.max_gap)))

    def pretrain() -> None:
        for _ in range(cfg.encoder.pretrain_updates if encoder_loss else 0):
            train_encoder()
        for _ in range(cfg.bonus.pretrain_updates if bonus_loss else 0):
            batch = buffer.sample_sequences(
                cfg.bonus.pretrain_batch_size, cfg.bonus.pretrain_length
            )
            optimizer.minimize(
                IntrinsicLoss(bonus, rescore=True)(batch.to(device))["loss_world_model"]
            )

    @torch.no_grad()
    def prioritize(windows: torch.Tensor) -> None:
        """Give windows their own TD error, by the same rule as after an update."""
        for index in windows.split(4 * replay.batch_size):
            batch = buffer[index].to(device)
            buffer.update_priority(index, objective(batch)["td_error"][:, 0])

    unscored, learning_since = [], None
    for rollout in collector:
        run.collected(rollout)
        unscored.append(buffer.extend(rollout))
        if learning_since is None and run.frames >= replay.warmup_frames:
            run.say("The warm-up is over. Pretraining, and compiling the update.")
            pretrain()
            actor.epsilon.copy_(epsilon)
            learning_since = run.frames - frames_per_turn
        if learning_since is not None:
            windows = torch.cat(unscored)
            unscored.clear()
            if replay.alpha and len(windows):
                prioritize(windows[buffer.storage.contains(windows)])
            optimizer.decay(
                1 - (1 - learner.final_lr_factor) * min(1, run.frames / cfg.total_frames)
            )
            while run.updates < (run.frames - learning_since) / learner.frames_per_update:
                batch = buffer.sample()
                results = update(batch)
                if replay.alpha:
                    buffer.update_priority(batch["index"][:, 0], results["td_error"][:, 0])
                if encoder_loss and run.updates % cfg.encoder.update_every == 0:
                    train_encoder()
                run.log(results)
                run.updates += 1
        run.tick()
    collector.shutdown()

    eval_env = with_agent_inputs(cfg, make_env(cfg, device, for_eval=True), bonus)
    evaluation = evaluate(eval_env, RecurrentQActor(network, cfg.eval.epsilon), cfg.eval.episodes)
    eval_env.close()
    return run.finish(evaluation)


if __name__ == "__main__":
    launch(NAME, train)
