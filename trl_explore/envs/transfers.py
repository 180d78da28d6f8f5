"""Moving a host simulator's step to a GPU at once, since the host waits for each transfer."""

import torch
from torch import Tensor


def in_one_transfer(tensors: list[Tensor], device: torch.device) -> list[Tensor]:
    """Return ``tensors`` on ``device``. Those on the host travel together, as bytes."""
    # The widest types go first, so that each tensor begins on a multiple of its item size.
    places = [i for i, x in enumerate(tensors) if x.is_cpu and x.numel()]
    places.sort(key=lambda i: -tensors[i].itemsize)
    moved = list(tensors)
    if len(places) > 1:
        parts = [tensors[i].contiguous().view(-1) for i in places]
        parts = [x.as_strided(x.shape, (1,)).view(torch.uint8) for x in parts]
        arrived = torch.cat(parts).to(device).split([len(x) for x in parts])
        for i, part in zip(places, arrived, strict=True):
            # A copy, since `torch.save` refuses views of one buffer as several types.
            moved[i] = part.view(tensors[i].dtype).view(tensors[i].shape).clone()
    return [x.to(device) for x in moved]


class HostCopy:
    """The host's copy of flags that were sent to a GPU, which spares reading them back."""

    def __init__(self) -> None:
        self._kept: tuple[Tensor, int, Tensor] | None = None

    def keep(self, sent: Tensor, own: Tensor) -> None:
        # An inference tensor does not count its changes.
        self._kept = None if sent.is_inference() else (sent, sent._version, own)

    def of(self, flags: Tensor) -> Tensor:
        """Return ``flags`` on the host. They are read unless they are the ones sent, unchanged."""
        if self._kept is not None:
            sent, version, own = self._kept
            is_the_same = (flags.data_ptr(), flags.numel()) == (sent.data_ptr(), sent.numel())
            if is_the_same and sent._version == version:
                return own.view(flags.shape)
        return flags.cpu()
