"""The board: the one key in the store that every node polls. It announces surveys, and carries the notices."""

from collections.abc import Callable

import msgspec

from lightning_ddp_guard.records import decode, encode
from lightning_ddp_guard.store.client import StoreClient

_KEY = "board"
STOOD_DOWN = "stood down"  # the topic by which a rank whose guard cannot work tells the other nodes


class Board(msgspec.Struct, frozen=True):
    survey: int = 0  # the number of the latest
    asker: int = 0  # its node, so that of two nodes that ask at once only one sees its own change
    is_asking: bool = False  # its asker is still collecting answers
    in_full: bool = False
    notices: dict[str, str] = {}  # as JSON, by topic


def read_board(client: StoreClient) -> Board:
    return decode(Board, client.compare_set(_KEY, "", "{}"))  # a read that does not wait for the key


def change_board(client: StoreClient, change: Callable[[Board], Board | None]) -> bool:
    """Apply ``change`` atomically, trying again if another node was quicker. Returns False once it gives None."""
    seen = client.compare_set(_KEY, "", "{}")
    while (changed := change(decode(Board, seen))) is not None:
        text = encode(changed).encode()
        if (seen := client.compare_set(_KEY, seen, text)) == text:
            return True
    return False


def pin(client: StoreClient, topic: str, text: str, overwrite: bool = False) -> None:
    """Put a notice on the board. Unless ``overwrite``, the first on its topic stays."""

    def add(board: Board) -> Board | None:
        if topic in board.notices and not overwrite:
            return None
        return msgspec.structs.replace(board, notices={**board.notices, topic: text})

    change_board(client, add)
