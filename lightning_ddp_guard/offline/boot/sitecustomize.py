"""Python runs this at start-up in each child of an offline process, which put this folder on its PYTHONPATH.

The child may be another Python altogether. So this file keeps to old syntax, never fails, and goes on to run the
``sitecustomize`` that it hides.
"""

import importlib.machinery
import importlib.util
import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))
_PACKAGE = "lightning_ddp_guard"


def _load(name: str, spec: "importlib.machinery.ModuleSpec | None") -> None:
    if spec is not None and spec.loader is not None:
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])


def _resume() -> None:
    """A Python that lacks the package gets it from beside this file."""
    if importlib.util.find_spec(_PACKAGE) is None:
        source = os.path.join(os.path.dirname(os.path.dirname(_HERE)), "__init__.py")
        _load(_PACKAGE, importlib.util.spec_from_file_location(_PACKAGE, source))
    importlib.import_module(_PACKAGE + ".offline.activation").resume()


if __name__ == "sitecustomize":
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
    try:
        if sys.version_info >= (3, 10):  # noqa: UP036
            _resume()
    except Exception as error:
        sys.stderr.write("ddp-guard: warning: this process does not spool Sentry's events: " + repr(error) + "\n")
    _load(__name__, importlib.machinery.PathFinder.find_spec(__name__))
