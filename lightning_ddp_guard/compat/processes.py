"""The private name of multiprocessing that offline mode leans on."""

from lightning_ddp_guard._patching import Patches


def send_to_children(patches: Patches, key: str, value: object) -> None:
    """Have ``value`` pickled into every process that this one spawns. Each ``Process`` copies its parent's config."""
    import multiprocessing

    process = multiprocessing.current_process()
    patches.set(process, "_config", {**vars(process)["_config"], key: value})
