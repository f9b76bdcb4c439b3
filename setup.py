"""The C helper behind ``port_range``. It is optional: where it does not compile, the package installs without it."""

import sys

from setuptools import Extension, setup

helper = Extension(
    "lightning_ddp_guard.preflight.network._bind",
    ["lightning_ddp_guard/preflight/network/_bind.c"],
    optional=True,
    py_limited_api=True,
)
setup(ext_modules=[helper] if sys.platform == "linux" else [])
