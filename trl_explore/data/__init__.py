"""Replay."""

from trl_explore.data.sequence_buffer import SequenceReplayBuffer

__all__ = ["SequenceReplayBuffer"]
