"""The dotted names that one piece of code uses, read from its bytecode."""

import dis
import functools
from collections.abc import Sequence
from types import CodeType

from msgspec import Struct

from lightning_ddp_guard.records import Location

_TESTS = ("isinstance", "issubclass", "hasattr", "type")
_COMPARING = ("IS_OP", "COMPARE_OP", "CONTAINS_OP", "MATCH_CLASS")
_DISPLAYS = ("BUILD_TUPLE", "BUILD_LIST", "BUILD_SET")

GATHERS_OF_EQUAL_SHAPES = ("all_gather", "all_gather_into_tensor", "all_gather_single")
_CARRYING_DATA = (
    *("all_gather_object", "gather_object", "gather_all_tensors", "all_reduce", "all_to_all", "all_to_all_single"),
    *("reduce_scatter", "reduce_scatter_tensor", "sync_dist_group=", *GATHERS_OF_EQUAL_SHAPES),
)
_CARRYING_DATA_IF_DISTRIBUTED = ("gather", "reduce", "scatter", "send", "recv", "isend", "irecv")


class Use(Struct, frozen=True):
    """One dotted name, such as ``self.trainer.strategy.reduce``. A keyword argument is one name that ends in ``=``."""

    names: tuple[str, ...]
    location: Location
    bare_call: bool = False  # called with no argument
    origin: str = ""  # the module that it comes from, where known: "torch.distributed"
    tested: bool = False  # only looked at, as the arguments of isinstance are
    taken_apart: bool = False  # looped over, unpacked or indexed

    def carries_data(self) -> bool:
        """Whether it names a collective that moves data between the ranks."""
        *path, name = self.names
        by_name = bool(path) and path[-1] in ("strategy", "dist", "distributed")
        distributed = by_name or self.origin.startswith("torch.distributed")
        return name in _CARRYING_DATA or (distributed and name in _CARRYING_DATA_IF_DISTRIBUTED)


@functools.lru_cache(maxsize=1024)
def uses_in(code: CodeType) -> tuple[Use, ...]:
    """The names in a code object and in those nested in it. A name on the result of a call starts with ``""``."""
    uses: list[Use] = []
    names: list[str] = []
    lines, line = dict(dis.findlinestarts(code)), code.co_firstlineno
    steps = list(dis.get_instructions(code))
    tested = _tested_steps(steps)
    for n, instruction in enumerate(steps):
        operation, argument = instruction.opname, instruction.argval
        if operation in ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR"):
            names = [*(names or [""]), argument]
        elif operation not in ("EXTENDED_ARG", "PUSH_NULL", "PRECALL"):
            if names:
                bare = operation.startswith("CALL") and instruction.arg == 0
                place = Location(code.co_filename, line)
                uses.append(Use(tuple(names), place, bare, "", n - 1 in tested, _takes_apart(steps[n : n + 2])))
            named = any(kind in operation for kind in ("LOAD_FAST", "LOAD_GLOBAL", "LOAD_DEREF", "LOAD_NAME"))
            names = []
            if named or operation in ("IMPORT_FROM", "LOAD_SUPER_ATTR"):
                names = [argument[-1] if isinstance(argument, tuple) else argument]  # Python 3.13 loads two at once
        line = lines.get(instruction.offset) or line
    start = Location(code.co_filename, code.co_firstlineno)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            uses += uses_in(constant)
        elif isinstance(constant, tuple):
            uses += [Use((f"{word}=",), start) for word in constant if isinstance(word, str)]
    return tuple(uses)


def _tested_steps(steps: Sequence[dis.Instruction]) -> set[int]:
    """The instructions that load what is only looked at."""
    tested: set[int] = set()
    for n, step in enumerate(steps):
        if step.opname == "LOAD_GLOBAL" and step.argval in _TESTS:
            tested.update(_arguments(steps, n))
        elif step.opname in _COMPARING:
            tested.update(_right_side(steps, n - (step.opname == "MATCH_CLASS")))  # its attributes' names come between
    return tested


def _arguments(steps: Sequence[dis.Instruction], function: int) -> range:
    """The instructions that load the arguments of a function, after the last call that is made among them."""
    first, depth = function + 1, 0
    for n, step in enumerate(steps[function:], function):
        if "JUMP" in step.opname or depth < 0:
            break
        depth += dis.stack_effect(step.opcode, step.arg)
        if step.opname.startswith("CALL"):
            if depth == 1:
                return range(first, n)
            first = n + 1
    return range(0)


def _right_side(steps: Sequence[dis.Instruction], end: int) -> range:
    """The instructions before ``end`` that load one dotted name, or a tuple of them."""
    names = 1
    if steps[end - 1].opname in _DISPLAYS:
        end, names = end - 1, steps[end - 1].argval
    first = end
    while names and steps[first - 1].opname.startswith("LOAD_"):
        first -= 1
        names -= steps[first].opname != "LOAD_ATTR"
    return range(first, end)


def _takes_apart(following: Sequence[dis.Instruction]) -> bool:
    """Whether the instructions loop over, unpack or index the value that was loaded before them."""
    is_indexing = following[-1].opname == "BINARY_SUBSCR" or following[-1].argrepr == "[]"
    return is_indexing or following[0].opname in ("GET_ITER", "UNPACK_SEQUENCE")
