"""A sequence buffer's writing, sampling and priorities, in a form that a graph can hold."""

from typing import NamedTuple

from tensordict import TensorDictBase
from torch import Tensor

from trl_explore.data.sequence_buffer import SequenceReplayBuffer
from trl_explore.data.window_sampler import WindowSampler
from trl_explore.data.window_storage import WindowStorage

_MOST_EXTRA_BYTES = 2**28


class Write(NamedTuple):
    """What the host knows of a write in advance. A graph serves all writes with the same values."""

    offset: int
    gone: int
    new: int


class FixedShapes:
    """Use a buffer that already holds windows, without reading a value back or checking one.

    It makes room for a last observation after every step, so that no tensor ever moves.
    """

    def __init__(self, buffer: SequenceReplayBuffer) -> None:
        self.storage: WindowStorage = buffer.storage
        self.sampler: WindowSampler = buffer.sampler
        self._writer = buffer.writer
        self.storage.streams.make_all_room()

    @staticmethod
    def suits(buffer: SequenceReplayBuffer) -> bool:
        """Whether the buffer is a plain one, with observations that are small enough to double."""
        storage = buffer.storage
        if type(buffer.sampler) is not WindowSampler or buffer.transform:
            return False
        rings = storage.streams.observations.values()
        return sum(ring.frames.nbytes for ring in rings) <= _MOST_EXTRA_BYTES

    def plan(self, rollout: TensorDictBase) -> Write | None:
        """Count a rollout that :meth:`write` takes next, unless it would displace all windows."""
        storage, streams, before = self.storage, self.storage.streams, self.sampler.live
        after = storage.live(time=streams.time + rollout.shape[1])
        if after.start >= before.stop:
            return None
        offset = min(storage.steps_to_a_window(), rollout.shape[1])
        streams.time, self.sampler.live = streams.time + rollout.shape[1], after
        self._writer.count(rollout)
        return Write(offset, after.start - before.start, after.stop - before.stop)

    def write(self, rollout: TensorDictBase, plan: Write) -> Tensor:
        """Add steps that continue the stored ones, and return the windows that they complete."""
        self.storage.write(rollout, plan.offset)
        return self.sampler.move_on(plan.gone, plan.new)

    def windows(self, index: Tensor) -> TensorDictBase:
        batch = self.storage.get(index)
        return batch.set("index", index.unsqueeze(1).expand(batch.shape))

    def sample(self, batch_size: int) -> TensorDictBase:
        index, weight = self.sampler.draw(batch_size)
        batch = self.windows(index)
        return batch.set("priority_weight", weight.unsqueeze(1).expand(batch.shape))
