"""Lightning's cluster environments and backends, as far as the start-up checks must know them."""

import sys
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from lightning_ddp_guard.compat.features import Feature
from lightning_ddp_guard.compat.lightning.trees import lightning_module
from lightning_ddp_guard.records import Name

STARTUP_CHECKS = Feature(
    "the launcher and the network are not checked at start-up, and port_range is not applied",
    ("Strategy._get_process_group_backend", "{tree}.strategies:DDPStrategy._start_method"),
)


class Launcher(Name):
    """Who starts the processes. Each value is the name of the cluster environment that Lightning has for it."""

    LIGHTNING = "LightningEnvironment"
    TORCHRUN = "TorchElasticEnvironment"
    SLURM = "SLURMEnvironment"
    OTHER = ""


def launcher_of(environment: object) -> Launcher:
    """A subclass is OTHER: it may read any variable it likes."""
    kind = type(environment)
    if kind.__module__.startswith("lightning") and kind.__name__ in tuple(Launcher):
        return Launcher(kind.__name__)
    return Launcher.OTHER


def is_environment(plugin: object) -> bool:
    return any(base.__name__ == "ClusterEnvironment" for base in type(plugin).__mro__)


def slurm_master() -> tuple[str, int]:
    """Where Lightning would have this SLURM job meet. The constructor is passed over, since it rejects some jobs."""
    fabric = "lightning.fabric" if find_spec("lightning") else "lightning_fabric"
    kind = import_module(f"{fabric}.plugins.environments").SLURMEnvironment
    environment = kind.__new__(kind)
    return environment.main_address, environment.main_port


def backend_of(strategy: Any) -> str:
    """The backend with which the strategy will make its process group. It needs ``STARTUP_CHECKS``."""
    return str(strategy._get_process_group_backend())


def lightning_version(strategy: object) -> str:
    """The version of the class tree that the strategy belongs to."""
    tree = lightning_module(strategy, "strategies").__name__.partition(".")[0]
    return str(sys.modules[tree].__version__)
