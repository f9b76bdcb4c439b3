"""A network namespace with no route out, which counts every attempt to leave it.

One process lives there and runs the functions that it is sent. The namespace's name server is a thread of that process,
and the kernel counts the connections that found no route, so programs in any language are seen.

    result, attempts = island.call(function, argument)    # top level, so that it pickles
    run = island.python("import wandb ...", tmp_path)
"""

import contextlib
import fcntl
import os
import signal
import site
import socket
import struct
import subprocess
import sys
import tempfile
import textwrap
import threading
import traceback
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SILENT = "silent.test"  # the name server never answers for hosts under this name

_UNSHARE = ["unshare", "--net", "--mount", *(["--map-root-user"] if os.geteuid() else [])]
_FOREIGN = ("WANDB_", "SENTRY_", "HF_", "COMET_", "NEPTUNE_", "CLEARML_", "DDP_GUARD_", "_DDP_GUARD_", "XDG_")


@dataclass(frozen=True)
class Attempts:
    names: tuple = ()  # one for each DNS query
    connections: int = 0


@dataclass
class Run:
    code: int
    out: str
    err: str
    attempts: Attempts


class Island:
    def __init__(self, connection):
        self._connection = connection

    def call(self, function, *args, **kwargs):
        self._connection.send((function, args, kwargs))
        result, failure, attempts = self._connection.recv()
        assert failure is None, failure
        return result, Attempts(*attempts)

    def run(self, command, folder, env=None, check=True):
        done, attempts = self.call(run_command, command, folder, env)
        assert not check or done.returncode == 0, done.stdout + done.stderr
        return Run(done.returncode, done.stdout, done.stderr, attempts)

    def python(self, source, folder, env=None, check=True, before=(), flags=()):
        return self.run([*before, sys.executable, *flags, write_script(source, folder)], folder, env, check)


def write_script(source, folder):
    (folder / "script.py").write_text(textwrap.dedent(source))
    return "script.py"


def run_command(command, folder, env=None):
    environment = {**os.environ, **(env or {})}
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=200)


@contextlib.contextmanager
def open_island():
    """Skips the test where this user may not make namespaces."""
    try:
        subprocess.run([*_UNSHARE, "mount", "--bind", os.devnull, "/etc/resolv.conf"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError) as error:
        give_up = pytest.fail if os.environ.get("OFFLINE_TESTS_MUST_RUN") else pytest.skip
        give_up(f"needs a network namespace, as root or in a user namespace: {getattr(error, 'stderr', error)}")
    env = {k: v for k, v in os.environ.items() if not k.startswith(_FOREIGN) and not k.lower().endswith("_proxy")}
    env["RES_OPTIONS"] = "attempts:2"  # the default. The harness would turn off the queries that are counted here
    here, there = Pipe()
    with tempfile.TemporaryDirectory() as home, here:
        process = subprocess.Popen(
            [*_UNSHARE, sys.executable, "-c", f"from {__name__} import serve; serve({there.fileno()})"],
            cwd=ROOT,
            env={**env, "HOME": home, "PYTHONUSERBASE": site.getuserbase()},
            pass_fds=[there.fileno()],
            start_new_session=True,
        )
        there.close()
        try:
            yield Island(here)
        finally:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def serve(descriptor):
    sys.path[0] = str(ROOT)
    _furnish()
    names = []
    resolver = socket.socket(type=socket.SOCK_DGRAM)
    resolver.bind(("127.0.0.1", 53))
    threading.Thread(target=_resolve, args=(resolver, names), daemon=True).start()
    with Connection(descriptor) as connection, contextlib.suppress(EOFError):
        while True:
            function, args, kwargs = connection.recv()
            names.clear()
            before, result, failure = _unrouted(), None, None
            try:
                result = function(*args, **kwargs)
            except BaseException:
                failure = traceback.format_exc()
            connection.send((result, failure, (tuple(names), _unrouted() - before)))


def _furnish():
    with socket.socket() as handle:
        fcntl.ioctl(handle, 0x8914, struct.pack("16sH22x", b"lo", 1))  # SIOCSIFFLAGS, IFF_UP
    files = {
        "resolv.conf": "nameserver 127.0.0.1\nsearch .\n",
        "hosts": f"127.0.0.1 localhost {socket.gethostname()}\n::1 localhost\n::ffff:127.0.0.1 localhost\n",
    }
    for name, text in files.items():
        (Path.home() / name).write_text(text)
        subprocess.run(["mount", "--bind", Path.home() / name, f"/etc/{name}"], check=True)


def _resolve(resolver, names):
    while True:
        query, client = resolver.recvfrom(4096)
        labels, at = [], 12
        while size := query[at]:
            labels.append(query[at + 1 : at + 1 + size].decode())
            at += 1 + size
        names.append(".".join(labels))
        if not names[-1].endswith(SILENT):
            no_such_name = struct.pack(">5H", 0x8183, 1, 0, 0, 0)
            resolver.sendto(query[:2] + no_such_name + query[12 : at + 5], client)


def _unrouted():
    fields, values = (line.split() for line in Path("/proc/net/snmp").read_text().splitlines()[:2])
    return int(values[fields.index("OutNoRoutes")])
