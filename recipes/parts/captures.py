"""The work on each rollout that is captured as a CUDA graph, without being compiled."""

from collections.abc import Callable, Iterable, Sequence

from tensordict import TensorDict, TensorDictBase

from trl_explore.functional.nested import leaves
from trl_explore.runs import Accelerator
from trl_explore.runs.compile.accelerator import Step
from trl_explore.runs.compile.compilers import Outputs
from trl_explore.transforms import IntrinsicReward

Updates = Callable[[TensorDictBase], Iterable[TensorDictBase]]


def captured_in_place(accelerator: Accelerator, step: Step) -> Step:
    """Return ``step``, which adds entries to a rollout, as one CUDA graph where there are such."""
    if not accelerator.cuda_graphs:
        return step

    def added(rollout: TensorDictBase) -> Outputs:
        before = leaves(rollout)
        return {key: x for key, x in leaves(step(rollout)).items() if x is not before.get(key)}

    captured = accelerator.captured_on_batches(added)
    return lambda rollout: rollout.update(captured(rollout))


def captured_updates(accelerator: Accelerator, updates: Updates) -> Updates:
    """Likewise for a function that takes several updates on a rollout, and yields their results."""
    if not accelerator.cuda_graphs:
        return updates

    def numbered(rollout: TensorDictBase) -> Outputs:
        return leaves(TensorDict({str(i): x for i, x in enumerate(updates(rollout))}))

    captured = accelerator.captured_on_batches(numbered)
    return lambda rollout: list(TensorDict(captured(rollout)).values())


def following(accelerator: Accelerator, scorers: Sequence[IntrinsicReward]) -> Step:
    """Return what has each scorer follow a rollout."""

    def follow(rollout: TensorDictBase) -> TensorDictBase:
        for scorer in scorers:
            scorer.follow(rollout)
        return rollout

    for scorer in scorers:
        accelerator.watch(scorer)
    return captured_in_place(accelerator, follow) if scorers else follow
