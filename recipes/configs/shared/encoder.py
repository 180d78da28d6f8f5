"""The keys of ``encoder=``."""

from dataclasses import dataclass

from omegaconf import MISSING

from trl_explore.recipes.configs.shared.network import NATURE_CNN
from trl_explore.recipes.configs.shared.settings import setting
from trl_explore.runs import SettingError

ENCODERS = ("wmse", "cpc", "idf", "stdim", "iic", "curl", "random")


@dataclass
class EncoderConfig:
    """Every choice has the same keys, so one sweep can hold several methods and their control."""

    name: str = MISSING
    size: int = setting(32, "width of the embedding; for iic, of its trunk", low=1)
    layers: list[list[int]] = setting(
        NATURE_CNN, "for images: each convolution's channels, kernel and stride"
    )
    standardize: bool = setting(False, "for images: subtract the mean frame of random play")
    lr: float = setting(5e-4, "the encoder's learning rate", low=0)
    batch_size: int = setting(256, "pairs in a batch; for cpc, steps", low=2)
    max_gap: int = setting(
        2,
        "wmse, stdim, iic: largest gap between the frames of a pair",
        low=1,
        only="encoder=auto,wmse,stdim,iic,curl",
    )
    max_shift: int = setting(
        4, "wmse, curl: largest shift of a frame, in pixels", low=0, only="encoder=auto,wmse,curl"
    )
    colour_jitter: float = setting(
        0.0,
        "wmse: size of random changes to each channel",
        low=0,
        high=0.99,
        only="encoder=auto,wmse",
    )
    intensity: float = setting(
        0.05,
        "curl: standard deviation of the change in intensity",
        low=0,
        high=0.5,
        only="encoder=curl",
    )
    temperature: float | None = setting(
        None,
        "cpc, curl: temperature of cosine scores; null: dot product or bilinear",
        above=0,
        only="encoder=cpc,curl",
    )
    key_update_rate: float = setting(
        0.05, "curl: the key encoder's Polyak rate", above=0, high=1, only="encoder=curl"
    )
    length: int = setting(16, "cpc: steps in a sequence", low=1, only="encoder=cpc")
    context_size: int = setting(256, "cpc: width of the GRU", low=1, only="encoder=cpc")
    clusters: int = setting(
        16, "iic: number of clusters, which is the embedding's width", low=2, only="encoder=iic"
    )
    heads: int = setting(
        5, "iic: number of heads to choose the best from", low=1, only="encoder=iic"
    )
    overclustering: int = setting(
        5, "iic: an extra head has this many times the clusters", low=0, only="encoder=iic"
    )

    def check_together(self) -> None:
        if self.name == "cpc" and self.batch_size % self.length:
            raise SettingError(
                f"encoder.length={self.length} must divide encoder.batch_size={self.batch_size}."
            )
