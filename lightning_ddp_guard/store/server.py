"""The store's server: serving it before there is a process group, and finding out who does.

It is the store that ``init_process_group`` will use: rank 0 opens the server first, and torch then shares it.
"""

import os
import sys
from collections.abc import Callable
from typing import Any

import psutil
from torch.distributed import PrefixStore, Store, TCPStore

from lightning_ddp_guard._errors import tolerating
from lightning_ddp_guard._patching import Patches, Proceed


def agent_hosts_store() -> bool:
    """Under torchrun the store is the agent's: it is there before rank 0, and may outlive a restart."""
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def serve(port: int) -> TCPStore:
    """Open the server, which lasts while the result or torch holds it. Raises RuntimeError if the port is taken."""
    libuv = os.environ.get("USE_LIBUV", "0" if os.name == "nt" else "1") == "1"  # as torch will choose
    return TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False, multi_tenant=True, use_libuv=libuv)


def once_shared(patches: Patches, listener: Callable[[], None]) -> None:
    """Call ``listener`` as soon as ``init_process_group`` has a store of its own, before it makes the backend."""

    def make(wrapped: Proceed, _: object, args: Any, kwargs: Any) -> Any:
        store = wrapped(*args, **kwargs)
        listener()
        return store

    with tolerating(KeyError, AttributeError, when="waiting for torch to share the store"):
        patches.wrap(sys.modules["torch.distributed.rendezvous"], "TCPStore", make)


def port_holder(port: int) -> tuple[str, bool]:
    """Describe the process that listens on ``port``, and say whether it runs the same script as this one."""
    with tolerating(psutil.Error, OSError, when="looking for the holder of a port"):
        for entry in psutil.net_connections("tcp"):
            if entry.status == psutil.CONN_LISTEN and entry.laddr and entry.laddr.port == port and entry.pid:
                holder = psutil.Process(entry.pid)
                same_script = entry.pid != os.getpid() and holder.cmdline()[:2] == psutil.Process().cmdline()[:2]
                return f"{holder.name()} (pid {entry.pid})", same_script
    return "", False


def hosts_store(store: Store) -> bool:
    """Whether the store's server runs in this process."""
    server, process = address_of(store), psutil.Process()
    with tolerating(psutil.Error, OSError, when="looking for the store's server"):
        connections = (getattr(process, "net_connections", None) or process.connections)("tcp")  # psutil < 6
        listening = {each.laddr.port for each in connections if each.status == psutil.CONN_LISTEN}
        return server is not None and server[1] in listening
    return False


def address_of(store: Store) -> tuple[str, int] | None:
    store = unwrapped(store)
    return (store.host, store.port) if isinstance(store, TCPStore) else None


def unwrapped(store: Store) -> Store:
    while isinstance(store, PrefixStore):
        store = store.underlying_store
    return store
