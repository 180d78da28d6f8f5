"""The SAC recipe's networks and loss, made from its config."""

from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.data import Bounded
from torchrl.envs import EnvBase
from torchrl.objectives import SACLoss

from trl_explore.modules import SoftCritic, SquashedActor, SquashedPolicy, learned_encoder
from trl_explore.objectives import MaxInfoSACLoss
from trl_explore.objectives.common import list_in_keys
from trl_explore.recipes.configs.sac_bonus.schema import SACConfig as Config
from trl_explore.recipes.parts.bonuses import make_bonuses
from trl_explore.recipes.parts.encoders import own_encoder
from trl_explore.recipes.parts.envs import make_env
from trl_explore.recipes.parts.errors import as_setting_error
from trl_explore.recipes.parts.units import normalized, observed_spec, with_reward_scale
from trl_explore.runs import Agent, SettingError

# The observation as the policy and the critics read it. A bonus reads the env's own.
_SEEN = "seen"


class SACNetworks(nn.ModuleDict):
    """``view`` standardises the observation for the policy and the critics."""

    view: nn.Module
    policy: SquashedPolicy
    critics: nn.ModuleList
    temperatures: nn.ParameterDict


def make_networks(cfg: Config, env: EnvBase) -> SACNetworks:
    sizes, actions = cfg.network, env.action_spec_unbatched
    if not isinstance(actions, Bounded):
        raise SettingError(
            f"{cfg.env.as_typed} has discrete actions, and SAC needs continuous ones: use dqn or "
            "ppo_bonus."
        )

    def make(kind: Any) -> Any:
        width = (sizes.hidden_sizes or [128])[0]
        own = own_encoder(sizes, "network", env)
        with as_setting_error("network.layers"):
            encoder = own or learned_encoder(
                observed_spec(env),
                width,
                hidden_size=width,
                layers=sizes.layers,
                lookup=True,
                flatten="all",
            )
        with as_setting_error(f"{cfg.env.as_typed} network.hidden_sizes={sizes.hidden_sizes}"):
            return kind(encoder, actions, sizes.hidden_sizes).to(env.device)

    first = {"entropy": cfg.learner.temperature} | ({"information": 1.0} if cfg.is_maxinfo else {})
    logs = {name: torch.tensor(x, device=env.device).log() for name, x in first.items()}
    networks = {
        "view": normalized(nn.Identity(), env),
        "policy": make(SquashedPolicy),
        "critics": nn.ModuleList(make(SoftCritic) for _ in range(sizes.critics)),
        "temperatures": nn.ParameterDict(logs),
    }
    with_reward_scale(cfg, networks["temperatures"])
    bonuses = make_bonuses(cfg.bonus, env, cfg.encoder.layers, cfg.encoder.size)
    return SACNetworks(networks | bonuses)


def make_loss(cfg: Config, networks: SACNetworks) -> SACLoss:
    """Return TorchRL's loss, on the very tensors that ``networks`` holds and saves."""
    policy, temperatures = networks.policy, networks.temperatures
    reach = (policy.high - policy.low) / 2
    actor = policy.as_probabilistic(_SEEN)
    critics = [
        TensorDictModule(x, [_SEEN, "action"], ["state_action_value"]) for x in networks.critics
    ]
    options: dict[str, Any] = {
        "num_qvalue_nets": len(critics),
        "loss_function": "l2",
        "target_entropy": (cfg.learner.target_entropy + reach.log()).sum().item(),
    }
    if cfg.is_maxinfo:
        bonus: Any = networks["bonus"]
        loss = MaxInfoSACLoss(actor, critics, bonus, **options)
        loss.log_weight = temperatures["information"]
    else:
        loss = SACLoss(actor, critics, **options)
    loss.log_alpha = temperatures["entropy"]
    loss.set_keys(reward="total_reward")
    loss.make_value_estimator(gamma=cfg.learner.gamma)
    loss.to(reach.device)
    # The loss stacks copies of the critics' weights. Make each critic a view of its row.
    for place, critic in enumerate(critics):
        for name, weight in (*critic.named_parameters(), *critic.named_buffers()):
            weight.data = loss.qvalue_network_params[tuple(name.split("."))].data[place]
    # Both are made at first use, which would compile the update a second time.
    list_in_keys(loss)
    _ = loss.target_entropy
    return loss


def standardized(networks: SACNetworks, batch: TensorDictBase) -> TensorDictBase:
    for steps in (batch, batch["next"]):
        steps[_SEEN] = networks.view(steps["observation"])
    return batch


def make_agent(cfg: Config, device: torch.device, networks: SACNetworks | None = None) -> Agent:
    """Return the agent that evaluation plays. Without ``networks`` it gets untrained ones."""
    env = make_env(cfg, device, for_eval=True)
    networks = networks or make_networks(cfg, env)
    actor = SquashedActor(networks.policy, networks.view, greedy=cfg.eval.greedy)
    return Agent(actor, env, networks, lambda x: x)
