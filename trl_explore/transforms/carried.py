"""State that a transform keeps for each env, outside the TensorDict."""

from typing import Any, Self

from torch import Tensor
from torchrl.envs import Transform

_PREFIX = "carried."


class CarriesState(Transform):
    """A transform whose ``carried`` tensors are saved with it, whatever the number of envs.

    They describe particular envs' episodes, so a clone begins without them.
    """

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.carried: dict[str, Tensor] = {}

    def carry(self, state: dict[str, Tensor]) -> None:
        """Keep ``state``: in place where it fits, so that a compiled step sees it."""
        for name, value in state.items():
            old = self.carried.get(name)
            if old is not None and (old.shape, old.device) == (value.shape, value.device):
                old.copy_(value)
            else:
                self.carried[name] = value.clone().contiguous()

    def clone(self) -> Self:
        twin = super().clone()
        twin.carried = {}
        return twin

    def _apply(self, function: Any, recurse: bool = True) -> Self:
        moved = {name: value.to(function(value[:0]).device) for name, value in self.carried.items()}
        self.carried.update(moved)
        return super()._apply(function, recurse)

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.update({prefix + _PREFIX + name: x for name, x in self.carried.items()})

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        device, own = next(self.buffers()).device, prefix + _PREFIX
        saved = [key for key in state if key.startswith(own)]
        self.carry({key.removeprefix(own): state.pop(key).to(device) for key in saved})
        super()._load_from_state_dict(state, prefix, *rest)
