"""Lightning's cluster environments, as far as the start-up checks must know them."""

from importlib import import_module
from importlib.util import find_spec

from lightning_ddp_guard.records import Name

_LIGHTNING = ("lightning", "lightning_fabric")
_PLACING = ("world_size", "global_rank", "local_rank", "node_rank")  # the methods that give a process its place


class Launcher(Name):
    """Who starts the processes. Each value is the name of the cluster environment that Lightning has for it."""

    LIGHTNING = "LightningEnvironment"
    TORCHRUN = "TorchElasticEnvironment"
    SLURM = "SLURMEnvironment"
    OTHER = ""


def launcher_of(environment: object) -> Launcher:
    """A subclass is OTHER, and so is one whose methods were replaced: either may read any variable it likes."""
    kind = type(environment)
    parts = [kind, *(getattr(environment, name, None) for name in _PLACING)]
    is_stock = all(str(getattr(part, "__module__", "")).partition(".")[0] in _LIGHTNING for part in parts)
    if is_stock and kind.__name__ in tuple(Launcher):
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
