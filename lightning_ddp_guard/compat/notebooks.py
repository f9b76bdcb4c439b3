"""IPython keeps each cell's source under a made-up file name, such as ``/tmp/ipykernel_7/2289579952.py``."""

import linecache
import sys

from lightning_ddp_guard._errors import tolerating


def cell_name(file: str) -> str | None:
    """The name that IPython's tracebacks give, such as ``Cell In[3]``. ``linecache`` knows it from then on."""
    with tolerating(AttributeError, KeyError, when="naming a notebook's cell"):
        shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
        if shell and (label := shell.compile.format_code_name(file)):
            name = " ".join(label)
            linecache.cache[name] = linecache.cache[file]
            return name
    return None
