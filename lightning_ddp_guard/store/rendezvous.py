"""The rendezvous: how ranks find each other on a store that may hold the keys of an earlier attempt.

Rank 0 opens a *round* under a random name, and the others check in to whichever round is current. Rank 0 then writes to
each of them under that rank's own random token, and all else that they share is filed under the round. So nothing that
an earlier attempt left behind, as it does in torchrun's store, is ever taken for a message of this one. No count of
attempts is needed, on which torchrun's agents can disagree.

Nothing here waits: callers poll, under the client's deadlines.
"""

import secrets
from collections.abc import Mapping
from typing import TypeVar

from lightning_ddp_guard.records import decode, encode
from lightning_ddp_guard.store.client import StoreClient

T = TypeVar("T")

MEMBERS = "members"  # the list of the greetings of those who have checked in, rank 0's first


class Rendezvous:
    """One process's part in it. A greeting is any record that holds the process's ``token``."""

    def __init__(self, client: StoreClient) -> None:
        self.client = client
        self.token = secrets.token_hex(8)  # unique to the process, unlike the rank that it claims
        self.round = ""

    def open(self, greeting: object) -> None:
        """On rank 0: start a new round."""
        self.round = secrets.token_hex(8)
        self.post(MEMBERS, greeting)
        self.client.set({"round": self.round})

    def current_round(self) -> str:
        return self.client.get("round").decode(errors="replace")

    def check_in(self, greeting: object) -> bool:
        """On any other rank: join the current round. Returns False if there is none, or none that is new."""
        current = self.current_round()
        if current == self.round:
            return False
        self.round = current
        self.post(MEMBERS, greeting)
        return True

    # Messages from rank 0 to one rank

    def send(self, messages: Mapping[str, object]) -> None:
        """Give each token its message, in place of the one before."""
        self.client.set({f"{self.round}/to/{token}": encode(message) for token, message in messages.items()})

    def receive(self, kind: type[T]) -> T | None:
        return self.get(f"to/{self.token}", kind) if self.round else None

    # Values that the whole round can read

    def put(self, topic: str, record: object) -> None:
        self.client.set({f"{self.round}/{topic}": encode(record)})

    def put_first(self, topic: str, record: object) -> None:
        """Put ``record`` unless the topic has one already."""
        self.client.compare_set(f"{self.round}/{topic}", "", encode(record))

    def get(self, topic: str, kind: type[T]) -> T | None:
        text = self.client.get(f"{self.round}/{topic}")
        return decode(kind, text) if text else None

    # Lists that the whole round can add to

    def post(self, topic: str, record: object) -> None:
        self.client.append(f"{self.round}/{topic}", f"{encode(record)}\n")
        self.client.add(f"{self.round}/{topic}/count", 1)

    def count(self, topic: str) -> int:
        return self.client.add(f"{self.round}/{topic}/count", 0)

    def read(self, topic: str, kind: type[T], skip: int = 0) -> list[T]:
        """The records of a list after the first ``skip``. Nothing is transferred unless there are some."""
        if self.count(topic) <= skip:
            return []
        return [decode(kind, line) for line in self.client.get(f"{self.round}/{topic}").splitlines()[skip:]]
