"""The private name of multiprocessing that offline mode leans on."""

import multiprocessing


def send_to_children(key: str, value: object) -> None:
    """Have ``value`` pickled into every process that this one spawns. Each ``Process`` copies its parent's config."""
    vars(multiprocessing.current_process())["_config"][key] = value
