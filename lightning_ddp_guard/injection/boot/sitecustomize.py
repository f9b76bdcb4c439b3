"""Python runs this at start-up in each process of a command under ``ddp-guard run``.

The process may be another Python altogether. So this file keeps to old syntax, never fails, and goes on to run the
``sitecustomize`` that it hides.
"""

import importlib.machinery
import importlib.util
import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))

if __name__ == "sitecustomize":
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
    try:
        if importlib.util.find_spec("lightning_ddp_guard") is not None:
            importlib.import_module("lightning_ddp_guard.injection").install()
        elif importlib.util.find_spec("lightning") or importlib.util.find_spec("pytorch_lightning"):
            raise ImportError("lightning-ddp-guard is not installed for " + sys.executable)
    except Exception as error:
        sys.stderr.write("ddp-guard: warning: this process is not guarded: " + str(error) + "\n")
    _spec = importlib.machinery.PathFinder.find_spec(__name__)
    if _spec is not None and _spec.loader is not None:
        sys.modules[__name__] = importlib.util.module_from_spec(_spec)
        _spec.loader.exec_module(sys.modules[__name__])
