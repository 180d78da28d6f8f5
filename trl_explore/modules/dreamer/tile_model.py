"""A world model that predicts the next symbolic observation itself, with no latent state."""

import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torchrl.data import TensorSpec
from torchrl.modules import DreamerV3MLP

from trl_explore.modules.dreamer.world_model import DreamerSizes, WorldModel, draw_class
from trl_explore.modules.flat import one_hot_columns
from trl_explore.modules.specs import entries_of, grid_classes, index_classes, name_of

_MOST_CLASSES = 64
_CELL_SIZE = 6  # The width of a cell's embedding, and of what the context tells each cell.
_OUTCOME_SIZE = 64
_OFFSETS = tuple(itertools.product(range(3), repeat=2))
_TRACE_DECAY = 0.9
_COPY_LOGIT = 8.0  # From the start, a tile or a counter is expected to stay as it is.


class TileLayout(NamedTuple):
    """Where a state holds the map's ids, the counters and the memory, in that order."""

    height: int
    width: int
    classes: tuple[int, ...]
    levels: tuple[int, ...]
    actions: int

    @property
    def ids(self) -> int:
        return self.height * self.width * len(self.classes)

    @property
    def observed(self) -> int:
        return self.ids + len(self.levels)

    @property
    def events(self) -> int:
        return self.actions + 2 * len(self.levels) + sum(self.classes)

    @property
    def remembered(self) -> int:
        return self.events + self.actions

    @property
    def near_size(self) -> int:
        return 9 * sum(self.classes) + len(self.levels) * (max(self.levels) + 1) + self.remembered

    def tiles(self, state: Tensor) -> Tensor:
        return state[:, : self.ids].unflatten(1, (self.height, self.width, -1))

    def counters(self, state: Tensor) -> Tensor:
        return state[:, self.ids : self.observed]

    def memory(self, state: Tensor) -> Tensor:
        return state[:, self.observed : self.observed + self.remembered]

    def around(self, state: Tensor) -> Tensor:
        """Return the 3x3 cells around the agent, one-hot."""
        row, column = self.height // 2, self.width // 2
        cells = self.tiles(state)[:, row - 1 : row + 2, column - 1 : column + 2]
        return one_hot_columns(cells, self.classes)

    def near(self, state: Tensor) -> Tensor:
        """Return those cells, the counters both one-hot and as shares, and the memory."""
        counters, most = self.counters(state).unsqueeze(-1), max(self.levels)
        parts = self.around(state), one_hot_columns(counters, [most]), counters / most
        return torch.cat([x.flatten(1) for x in (*parts, self.memory(state))], dim=1)

    def remember(self, state: Tensor, action: Tensor, after: Tensor, reward: Tensor) -> Tensor:
        """Return the memory after a step, with a one-hot action and an ``[N, 1]`` reward."""
        change = self.counters(after) - self.counters(state)
        gone = ((around := self.around(state)) - self.around(after)).sum((1, 2))
        events = torch.cat([action, change, -change, gone], dim=1).clamp(0, 1)
        rewarded, trace = self.memory(state).split([self.events, self.actions], dim=1)
        is_empty = around.flatten(1, 2)[:, 1::2, self.classes[0]].amin(1, keepdim=True)
        trace = _TRACE_DECAY * trace + action * (1 - is_empty)
        return torch.cat([rewarded.maximum(events * reward.clamp(0, 1)), trace], dim=1)


class _View(nn.Module):
    """The first layer of an actor or a critic, on what is near and on each cell's embedding."""

    def __init__(self, layout: TileLayout, units: int) -> None:
        super().__init__()
        self.layout, self.cell = layout, nn.Linear(sum(layout.classes), _CELL_SIZE, bias=False)
        self.far = nn.Linear(layout.height * layout.width * _CELL_SIZE, units, bias=False)
        self.near, self.norm = nn.Linear(layout.near_size, units), nn.RMSNorm(units, eps=1e-4)

    def forward(self, state: Tensor) -> Tensor:
        cells = self.cell(one_hot_columns(self.layout.tiles(state), self.layout.classes))
        hidden = self.near(self.layout.near(state)) + self.far(cells.flatten(1))
        return nn.functional.silu(self.norm(hidden.float()))


class _OutcomeHead(nn.Linear):
    def forward(self, state: Tensor) -> Tensor:
        return super().forward(state[:, -self.in_features :])


def _draw_together(probabilities: Tensor, noise: Tensor) -> Tensor:
    """Draw ``[N, H, W]`` ids by systematic sampling, from one uniform number for each map.

    Each cell has its own odds, and the number of ids above 0 is within one of its mean. If cells
    were drawn independently, a creature that may move would often vanish or appear twice.
    """
    filled = 1 - probabilities[..., 0].flatten(1)
    offsets = noise + filled.cumsum(1) - filled
    return draw_class(probabilities, (offsets - offsets.floor()).view(probabilities.shape[:-1]))


class TileWorldModel(WorldModel):
    """Predict a map's tiles and the agent's counters as categories, one step ahead.

    It is for a view that is centred on the agent and scrolls by at most a cell a step. An MLP reads
    the action, the counters and the 3x3 cells around the agent. From its output, the *context*,
    come each counter's change and the way that the map scrolls. A convolution then edits the
    scrolled map, and fills in its edge. All entries are sampled at once, as in Dedieu et al. 2025
    (arXiv:2502.01591).

    Its *memory* follows fixed rules. It has an entry for each event: an action, a counter's rise,
    its fall, and a kind of cell becoming rarer around the agent. The entry is the largest reward,
    up to 1, that has come with that event in the episode. So the model can tell that a reward is
    given only once, where the policy would otherwise collect it again and again in imagination.
    It also has a decaying count of each action taken beside a creature, which stands in for the
    creature's hidden health.

    A *state* is the ids, the counters, the memory, and features of the step that led to them, from
    which the reward and the continue flag are predicted. In a real state those features are zero.

    Args:
        observation_specs: one ``[H, W, 2]`` grid of ids with odd sides, and one vector of indices.
            A cell's ids are its ground and its creature, where 0 is none.
        action_spec: one env's discrete action.
        sizes: it uses ``units``, ``layers``, ``bins``, and ``depth`` for the convolution.
    """

    reads_reward = True
    is_level: Tensor

    def __init__(
        self,
        observation_specs: Mapping[str, TensorSpec],
        action_spec: TensorSpec,
        sizes: DreamerSizes | None = None,
    ) -> None:
        super().__init__(action_spec, sizes := sizes or DreamerSizes(units=256, depth=32))
        if not self.is_discrete:
            raise ValueError("A model of tiles needs a discrete action.")
        self.layout = layout = self._find_layout(observation_specs)
        self.state_size = layout.observed + layout.remembered + _OUTCOME_SIZE
        units, kinds, counters = sizes.units, sum(layout.classes), len(layout.levels)
        inputs, most = layout.near_size + self.actions.out_features, max(layout.levels)
        self.context = DreamerV3MLP(inputs, None, sizes.layers, units)
        self.scroll, self.change = nn.Linear(units, 9), nn.Linear(units, counters * (2 * most - 1))
        self.told = nn.Linear(units, layout.height * layout.width * _CELL_SIZE)
        self.edit = nn.Conv2d(kinds + _CELL_SIZE, sizes.depth, 3, padding=1)
        self.edit.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.tile = nn.Linear(sizes.depth, kinds)
        self.outcome = DreamerV3MLP(units + counters + layout.near_size, None, 2, _OUTCOME_SIZE)
        self.reward_head = _OutcomeHead(_OUTCOME_SIZE, sizes.bins)
        self.continue_head = _OutcomeHead(_OUTCOME_SIZE, 1)
        for weight in self.reward_head.parameters():
            nn.init.zeros_(weight)
        with torch.no_grad():
            self.change.bias.view(counters, -1)[:, most - 1] = _COPY_LOGIT
        is_level = torch.arange(most) < torch.tensor(layout.levels).unsqueeze(1)
        self.register_buffer("is_level", is_level.float(), persistent=False)

    def _find_layout(self, observation_specs: Mapping[str, TensorSpec]) -> TileLayout:
        specs = {
            (key, *path): spec
            for key, whole in observation_specs.items()
            for path, spec in entries_of(whole).items()
        }
        for (grid, tiles), (vector, counts) in itertools.permutations(specs.items(), 2):
            classes, levels = grid_classes(tiles), index_classes(counts)
            if len(specs) == 2 and classes and len(classes) == 2 and levels and counts.ndim == 1:
                levels = levels if isinstance(levels, list) else [levels] * counts.shape[0]
                is_centred = all(side % 2 and side >= 3 for side in tiles.shape[:2])
                if is_centred and max(*classes, *levels) <= _MOST_CLASSES:
                    self.observation_keys = {"tiles": grid, "counters": vector}
                    (height, width, _), actions = tiles.shape, self.actions.out_features
                    return TileLayout(height, width, tuple(classes), tuple(levels), actions)
        found = ", ".join(f"{name_of(key[1:])} {list(x.shape)}" for key, x in specs.items())
        raise ValueError(
            "A model of tiles needs two entries: an [H, W, 2] grid with odd sides, of each cell's "
            f"ground and creature, and a vector of indices. Each has at most {_MOST_CLASSES} "
            f"values. The observation has {found}."
        )

    def head(self, outputs: int, scale: float = 1.0) -> nn.Module:
        units, layers = self.sizes.units, self.sizes.layers
        rest = DreamerV3MLP(units, outputs, layers - 1, units, scale)
        return nn.Sequential(_View(self.layout, units), rest)

    def observed_in(self, steps: Mapping[Any, Tensor]) -> Tensor:
        """Return the ids and counters of ``[N]`` steps, as a state begins."""
        return torch.cat([steps[x].flatten(1).float() for x in self.observation_keys.values()], 1)

    def state_at(self, steps: TensorDictBase) -> Tensor:
        before, action, reward = (
            steps[x] for x in ("recurrent_state", "prev_action", "prev_reward")
        )
        memory = self.layout.remember(before, action, seen := self.observed_in(steps), reward)
        return nn.functional.pad(torch.cat([seen, memory], dim=1), (0, _OUTCOME_SIZE))

    def predict(self, state: Tensor, action: Tensor) -> tuple[Tensor, list[Tensor], Tensor]:
        """Return the context, the logits of each channel's next ids, and those of the counters."""
        layout, most = self.layout, max(self.layout.levels)
        height, width = layout.height, layout.width
        context = self.context(torch.cat([layout.near(state), action], dim=1))

        cells = one_hot_columns(layout.tiles(state), layout.classes)
        padded = nn.functional.pad(cells, (0, 0, 1, 1, 1, 1))
        shares = self.scroll(context).float().softmax(1)[:, :, None, None, None].unbind(1)
        first, *others = (
            share * padded[:, row : row + height, column : column + width]
            for share, (row, column) in zip(shares, _OFFSETS, strict=True)
        )
        scrolled = sum(others, first)
        told = self.told(context).float().unflatten(1, (height, width, -1))
        edits = self.edit(torch.cat([scrolled, told], dim=-1).permute(0, 3, 1, 2))
        tiles = self.tile(edits.permute(0, 2, 3, 1).relu()).float() + _COPY_LOGIT * scrolled

        # Predicted as a change, what is learned about a counter at one level holds at the others.
        changes = self.change(context).float().unflatten(1, (len(layout.levels), -1))
        levels = torch.arange(most, device=state.device)
        counters = changes.gather(2, levels + most - 1 - layout.counters(state).long()[..., None])
        counters = counters + (self.is_level - 1) * 1e4
        return context, list(tiles.split(list(layout.classes), dim=-1)), counters

    def outcome_of(self, state: Tensor, context: Tensor, after: Tensor) -> Tensor:
        """Return the features of a step that led to the ids and counters ``after``."""
        layout = self.layout
        change = (layout.counters(after) - layout.counters(state)).clamp(-3, 3)
        near = layout.near(torch.cat([after, layout.memory(state)], dim=1))
        return self.outcome(torch.cat([context.float(), change, near], dim=1)).float()

    def noise(self, *shape: int) -> Tensor:
        return torch.rand(*shape, self.layout.observed, device=self.is_level.device)

    def imagine(self, state: Tensor, action: Tensor, noise: Tensor) -> Tensor:
        layout, (context, tiles, counters) = self.layout, self.predict(state, action)
        (ground, creatures), own = (x.softmax(-1) for x in tiles), layout.tiles(noise)
        ids = draw_class(ground, own[..., 0]), _draw_together(creatures, own[:, 0, 0, 1:])
        counters = draw_class(counters.softmax(-1), layout.counters(noise))
        after = torch.cat([torch.stack(ids, -1).flatten(1), counters], dim=1)
        outcome = self.outcome_of(state, context, after)
        reward = self.two_hot.decode(self.reward_head(outcome).float()).view(-1, 1)
        return torch.cat([after, layout.remember(state, action, after, reward), outcome], dim=1)
