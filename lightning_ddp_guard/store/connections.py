"""A node's connections to the store of a running process group, under a prefix that is this attempt's own."""

from torch.distributed import Store

from lightning_ddp_guard.store import server
from lightning_ddp_guard.store.client import StoreClient
from lightning_ddp_guard.store.keepalive import Keepalive


class Connections:
    """The node's clients of the store, one for each thread, and its keepalive.

    Any thread may ask for a client, and each keeps to its own. A store in trouble may block any method.
    """

    def __init__(self, store: Store, attempt: str, rank_zero_hosts: bool) -> None:
        self.rank_zero_hosts = rank_zero_hosts  # the server, which is otherwise, say, in torchrun's agent
        self._prefix = f"ddp-guard/{attempt}"
        self._store: Store | None = server.unwrapped(store)
        self._clients: dict[str, StoreClient] = {}
        self.keepalive = Keepalive(server.address_of(store))

    def shared(self) -> StoreClient:
        """A client on the process group's own connection: for brief calls only, since a call holds it."""
        return StoreClient(self._prefix, self._store)

    def client(self, thread: str) -> StoreClient:
        """The client of the thread of that name, which connects on first use."""
        if thread not in self._clients:
            client = self.shared()
            if self.keepalive.server is not None:
                client.connect(*self.keepalive.server)
            self._clients[thread] = client
        return self._clients[thread]

    def forget(self, thread: str) -> None:
        """After an error: connect anew next time."""
        self._clients.pop(thread, None)

    def close(self) -> None:
        """Let go of the store at once, whoever still refers to this object: the server may be in this process."""
        self._store, self._clients, self.keepalive.server = None, {}, None
        self.keepalive.close()
