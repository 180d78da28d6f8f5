"""What a run says of its agent before it trains."""

from torchrl.data import TensorSpec
from torchrl.envs import EnvBase

from trl_explore.modules.encoders import cell_size
from trl_explore.modules.specs import entries_of, grid_classes, is_image_spec, name_of
from trl_explore.recipes.common.agent import BaseAgent
from trl_explore.recipes.common.units import observed_spec
from trl_explore.runs import say

_COSTLY = 2**14  # As many inputs as that outweigh the rest of a default network.


def announce(agent: BaseAgent, env: EnvBase) -> None:
    """Give its parameters and its bonuses, and name an entry that will cost most of the time."""
    counts = {name: sum(x.numel() for x in own.parameters()) for name, own in agent.items()}
    each = [f"{count:,} in {name}" for name, count in counts.items() if count]
    detail = f": {', '.join(each)}" if len(each) > 1 else ""
    say(f"The agent has {sum(x.numel() for x in agent.parameters()):,} parameters{detail}.")
    if (bonus := getattr(agent.cfg, "bonus", None)) is not None:
        say(bonus.announcement)
    keys = getattr(getattr(agent.cfg, "network", None), "observation_keys", None)
    specs = entries_of(observed_spec(env, keys))
    costs = {path: _cost(spec) for path, spec in specs.items()}
    path = max(costs, key=costs.__getitem__)
    large = [x for x, cost in costs.items() if cost >= costs[path] / 2]
    if costs[path] >= _COSTLY and 2 * sum(costs[x] for x in large) > sum(costs.values()):
        names = " and ".join(repr(name_of(x)) for x in large)
        values = sum(specs[x].shape.numel() for x in large)
        key = "env.resize" if is_image_spec(specs[path]) else "env.observation_keys"
        say(f"Most of the time will go to the {values:,} values of {names}. Set {key} for fewer.")


def _cost(spec: TensorSpec) -> float:
    """Return about how many inputs an entry gives its first layer. A convolution skips pixels."""
    if classes := grid_classes(spec):
        return spec.shape[:2].numel() * cell_size(classes)
    return spec.shape.numel() / (4 if is_image_spec(spec) else 1)
