"""Python runs this at start-up in each process under ``ddp-guard run``, and in each child of an offline process.

The process may be another Python altogether. So this file keeps to old syntax, never fails, and goes on to run the
``sitecustomize`` that it hides. It spells out the variables of ``__init__.py``, which it may be unable to import.
"""

import importlib.machinery
import importlib.util
import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))
_PACKAGE = "lightning_ddp_guard"
_C10D = "torch.distributed.distributed_c10d"


def _load(name: str, spec: "importlib.machinery.ModuleSpec | None") -> None:
    if spec is not None and spec.loader is not None:
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])


def _guard_job() -> None:
    """Nothing more happens until the process imports torch."""
    if importlib.util.find_spec(_PACKAGE) is None:
        if importlib.util.find_spec("torch"):
            raise ImportError("lightning-ddp-guard is not installed for " + sys.executable)
        return
    injection = _PACKAGE + ".injection"
    watch = importlib.import_module(_PACKAGE + "._imports").ImportWatch()
    for name in importlib.import_module(_PACKAGE + ".compat.lightning.trees").TREES:
        watch.after(name, lambda tree: importlib.import_module(injection + ".trainers").guard_trainers(tree))
    watch.after(_C10D, lambda c10d: importlib.import_module(injection).guard_groups(c10d))
    sys.meta_path.insert(0, watch)


def _go_offline() -> None:
    """That needs none of the package's dependencies, so a Python that lacks the package gets it from here."""
    if importlib.util.find_spec(_PACKAGE) is None:
        source = os.path.join(os.path.dirname(_HERE), "__init__.py")
        _load(_PACKAGE, importlib.util.spec_from_file_location(_PACKAGE, source))
    importlib.import_module(_PACKAGE + ".offline.activation").resume()


if __name__ == "sitecustomize":
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
    try:
        if "_DDP_GUARD_RUN_RECEIPTS" in os.environ:
            _guard_job()
    except Exception as error:
        sys.stderr.write("ddp-guard: warning: this process is not guarded: " + str(error) + "\n")
    try:
        if "_DDP_GUARD_OFFLINE_MODE" in os.environ and sys.version_info >= (3, 10):
            _go_offline()
    except Exception as error:
        sys.stderr.write("ddp-guard: warning: this process does not spool Sentry's events: " + repr(error) + "\n")
    _load(__name__, importlib.machinery.PathFinder.find_spec(__name__))
