"""Lightning's cluster environments, as far as the start-up checks must know them."""

import sys
from importlib import import_module
from importlib.util import find_spec
from typing import Literal

from lightning_ddp_guard.compat.lightning.trees import lightning_module

_KINDS: dict[str, Literal["lightning", "torchrun", "slurm"]] = {
    "LightningEnvironment": "lightning",
    "TorchElasticEnvironment": "torchrun",
    "SLURMEnvironment": "slurm",
}


def launcher_of(environment: object) -> Literal["lightning", "torchrun", "slurm", "other"]:
    """A subclass is "other": it may read any variable it likes."""
    kind = type(environment)
    return _KINDS.get(kind.__name__, "other") if kind.__module__.startswith("lightning") else "other"


def is_environment(plugin: object) -> bool:
    return any(base.__name__ == "ClusterEnvironment" for base in type(plugin).__mro__)


def slurm_master() -> tuple[str, int]:
    """Where Lightning would have this SLURM job meet. The constructor is passed over, since it rejects some jobs."""
    fabric = "lightning.fabric" if find_spec("lightning") else "lightning_fabric"
    kind = import_module(f"{fabric}.plugins.environments").SLURMEnvironment
    environment = kind.__new__(kind)
    return environment.main_address, environment.main_port


def lightning_version(strategy: object) -> str:
    tree = lightning_module(strategy, "strategies").__name__.partition(".")[0]
    return str(sys.modules[tree].__version__)
