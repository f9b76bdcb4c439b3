"""Finds what only the garbage collector could free. A forked worker that frees a CUDA object that way aborts."""

import contextlib
import gc
import types

import networkx
import torch


@contextlib.contextmanager
def our_cycles():
    """Yields a list that gets, at the end, the cycles which the block left as garbage and the guard has a part in.

    Those that lead to no tensor are left out, and so are a Trainer's own.
    """
    found = []
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        yield found
        gc.collect()
        found += _cycles_in(gc.garbage)
    finally:
        gc.set_debug(0)
        gc.garbage.clear()


def _cycles_in(garbage):
    objects = {id(each): each for each in garbage}
    graph = networkx.DiGraph((id(each), id(held)) for each in garbage for held in gc.get_referents(each))
    objects |= {id(held): held for each in garbage for held in gc.get_referents(each)}
    for cycle in networkx.strongly_connected_components(graph):
        names = {_name(objects[key]) for key in cycle} if len(cycle) > 1 else set()
        ours = sorted(name for name in names if "lightning_ddp_guard" in name)
        if ours and not any(name.endswith(".Trainer") for name in names):
            held = (type(objects[key]) for key in networkx.descendants(graph, next(iter(cycle))))
            if any(issubclass(kind, torch.Tensor | torch.nn.Module) or kind.__name__ == "Event" for kind in held):
                yield ours


def _name(value):
    if type(value) is types.FrameType:
        return f"{value.f_globals.get('__name__')}.{value.f_code.co_name}"
    named = value if type(value) is types.FunctionType else type(value)
    return f"{named.__module__}.{named.__qualname__}"
