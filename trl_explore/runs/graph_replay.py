"""Learning from replay, with the sampling and the new priorities inside the update's graph."""

from collections.abc import Callable, Iterator

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from trl_explore.data import SequenceReplayBuffer
from trl_explore.data.sequence_buffer import FixedShapes, Write
from trl_explore.functional.nested import leaves
from trl_explore.runs.compile.accelerator import Accelerator, Step
from trl_explore.runs.compile.compilers import Outputs
from trl_explore.runs.optimizer import Optimizer


class GraphReplay:
    """Store rollouts in a buffer, and minimise an objective on its samples.

    In a compiled or captured run, an update is one graph from the sample to the new priorities, and
    nothing is read back from the device. That needs a prioritized or uniform buffer on the run's
    device, with at most 256 MB of observations. Any other is used through its own methods.

    Args:
        buffer: holds the windows.
        accelerator: compiles and captures.
        objective: maps a batch to its ``loss_*`` entries, and to each window's ``"priority"``.
        optimizer: minimises the sum of the losses.
        after: is called after each step of the optimiser.
        batch_size: the windows in a batch.
        together: outside a graph, the most batches that are sampled between priority updates.
        is_unbroken: whether each rollout is known to continue the last, as a local collector's
            does. Then only the first ones are checked.
        on_batch: is shown each batch before its update. With it, sampling is outside the graph.

    Example:
        >>> from trl_explore.envs import Labyrinth
        >>> network = torch.nn.Linear(4, 1)
        >>> def objective(batch):
        ...     errors = network(batch["observation"]).square().mean((1, 2))
        ...     return TensorDict(loss_error=errors.mean(), priority=errors)
        >>> replay = GraphReplay(
        ...     SequenceReplayBuffer(100, unroll=2),
        ...     Accelerator(torch.device("cpu"), compile=False),
        ...     objective,
        ...     Optimizer({network: 1e-3}, eps=1e-8),
        ...     batch_size=5,
        ... )
        >>> new_windows = replay.extend(Labyrinth(num_envs=4).rollout(6))
        >>> [results["priority"].shape for results in replay.updates(2)]
        [torch.Size([5]), torch.Size([5])]
    """

    def __init__(
        self,
        buffer: SequenceReplayBuffer,
        accelerator: Accelerator,
        objective: Step,
        optimizer: Optimizer,
        after: Callable[[], None] | None = None,
        *,
        batch_size: int,
        together: int = 1,
        is_unbroken: bool = True,
        on_batch: Callable[[TensorDictBase], None] | None = None,
    ) -> None:
        self.buffer, self._accelerator, self._objective = buffer, accelerator, objective
        self._batch_size, self._together, self._is_unbroken = batch_size, together, is_unbroken
        self._has_priorities = bool(getattr(buffer.sampler, "alpha", True))
        self._update = accelerator.update(objective, optimizer, after)
        self._whole_update = accelerator.update(self._sampled_objective, optimizer, after)
        self._write = accelerator.captured_on_batches(self._write_planned)
        self._score = accelerator.captured(self._score_windows)
        self._score_many = accelerator.fused(self._score_windows, "the first priorities")
        self._fixed: FixedShapes
        self._on_batch, self.uses_the_graph = on_batch, False
        self._may_use_the_graph = isinstance(buffer, SequenceReplayBuffer) and on_batch is None

    def extend(self, rollout: TensorDictBase) -> Tensor:
        """Add ``[num_envs, T]`` steps, and return the windows that they complete."""
        if self.uses_the_graph and self._is_unbroken and (plan := self._fixed.plan(rollout)):
            return self._write(rollout, plan)["new"]
        new, accelerator = self.buffer.extend(rollout), self._accelerator
        is_wanted = self._may_use_the_graph and (accelerator.compiles or accelerator.cuda_graphs)
        if is_wanted and not self.uses_the_graph and len(self.buffer):
            is_here = self.buffer.storage.streams.clock.device.type == accelerator.device.type
            if is_here and FixedShapes.suits(self.buffer):
                self._fixed, self.uses_the_graph = FixedShapes(self.buffer), True
        return new

    def _write_planned(self, rollout: TensorDictBase, plan: Write) -> Outputs:
        return {"new": self._fixed.write(rollout, plan)}

    @torch.no_grad()
    def prioritize(self, windows: Tensor) -> list[TensorDictBase]:
        """Give windows their own priorities. Return the objective's results, to check."""
        pieces = windows.split(most := 4 * self._batch_size) if len(windows) else ()
        if not self.uses_the_graph:
            return list(map(self._scored, pieces))
        # The last piece may have any size, and each would be compiled.
        return [
            TensorDict((self._score_many if len(x) == most else self._score)(x)) for x in pieces
        ]

    def _scored(self, windows: Tensor) -> TensorDictBase:
        results = self._objective(self.buffer[windows].to(self._accelerator.device))
        self._return_priorities(windows, results["priority"])
        return results

    def _score_windows(self, windows: Tensor) -> Outputs:
        return leaves(self._with_priorities_set(self._fixed.windows(windows)))

    def updates(self, count: int) -> Iterator[TensorDictBase]:
        """Take ``count`` updates, each as it is asked for, and yield the objective's results."""
        if self.uses_the_graph:
            yield from map(
                self._whole_update, [TensorDict(device=self._accelerator.device)] * count
            )
            return
        for done in range(0, count, self._together):
            rows = self.buffer.sample(self._batch_size * min(self._together, count - done))
            batches, priorities = rows.split(self._batch_size), []
            for batch in batches:
                if self._on_batch is not None:
                    self._on_batch(batch)
                priorities.append((results := self._update(batch))["priority"])
                if len(priorities) == len(batches):
                    self._return_priorities(rows["index"][:, 0], torch.cat(priorities))
                yield results

    def _return_priorities(self, windows: Tensor, priorities: Tensor) -> None:
        if self._has_priorities:  # If one is not finite, the run's check of the losses names it.
            self.buffer.update_priority(windows, priorities.nan_to_num(0.0, 0.0))

    def _sampled_objective(self, _: TensorDictBase) -> TensorDictBase:
        return self._with_priorities_set(self._fixed.sample(self._batch_size))

    def _with_priorities_set(self, batch: TensorDictBase) -> TensorDictBase:
        results = self._objective(batch)
        if self._has_priorities:
            self._fixed.sampler.set_priority(batch["index"][:, 0], results["priority"])
        return results
