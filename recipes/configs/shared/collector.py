"""The keys of ``collector=``: where the envs are stepped."""

from dataclasses import dataclass

from trl_explore.recipes.configs.shared.settings import free_setting
from trl_explore.runs import SettingError

COLLECTORS = ("local", "process", "ray")


@dataclass
class CollectorConfig:
    """Every choice has the same keys, so one sweep can compare them. ``local`` reads none."""

    name: str = "local"
    actors: int = free_setting(
        2,
        "number of processes that env.num_envs is divided among",
        low=1,
        only="collector=process,ray",
    )
    address: str | None = free_setting(None, "ray: a cluster's host:port, or auto; null: start one")
    max_restarts: int = free_setting(
        3, "total number of failed actors to replace", low=0, only="collector=process,ray"
    )
    timeout: float = free_setting(
        600,
        "seconds before a silent actor is taken for dead",
        above=0,
        high=1e6,
        only="collector=process,ray",
    )

    def check_with(self, num_envs: int) -> None:
        if self.address is not None and self.name != "ray":
            raise SettingError(f"collector.address={self.address} needs collector=ray.")
        if self.name != "local" and self.actors > num_envs:
            raise SettingError(
                f"collector.actors={self.actors} cannot share env.num_envs={num_envs}, which "
                "counts the envs of all actors: raise that."
            )


@dataclass
class OffPolicyCollectorConfig(CollectorConfig):
    queue: int = free_setting(
        2,
        "iterations that actors collect ahead of the learner",
        low=0,
        high=1000,
        only="collector=process,ray",
    )
    sync_every: int = free_setting(
        1,
        "send the weights to the actors once in this many iterations",
        low=1,
        only="collector=process,ray",
    )
