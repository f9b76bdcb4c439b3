"""The C helper, against a stand-in backend that is linked in each of the ways in which a library can call bind()."""

import ctypes
import os
import shutil
import socket
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from lightning_ddp_guard.preflight.network import ports
from tests.harness import run_ranks
from tests.preflight.parts import needs_helper, unused_range

ROOT = Path(__file__).parents[3]
BACKEND = """
#include <netinet/in.h>
int open_port(int fd, int port, int stream) {
    struct sockaddr_in address = {AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}};
    return bind(fd, (struct sockaddr *)&address, sizeof address) || (stream && listen(fd, 8));
}
"""
LINKS = {
    "libnccl-lazy.so": ["-Wl,-z,lazy"],
    "libnccl-relro.so": ["-Wl,-z,relro,-z,now"],
    "libnccl-noplt.so": ["-fno-plt", "-Wl,-z,relro,-z,now"],
    "libother.so": [],
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    if not shutil.which("gcc"):
        pytest.skip("needs gcc")
    folder = tmp_path_factory.mktemp("backends")
    for name, flags in LINKS.items():
        build = ["gcc", "-shared", "-fPIC", *flags, "-xc", "-", "-o", folder / name]
        subprocess.run(build, input=BACKEND, text=True, check=True)
    return folder


def open_port(library, port=0, kind=socket.SOCK_STREAM):
    end = socket.socket(socket.AF_INET, kind)
    return None if library.open_port(end.fileno(), port, kind == socket.SOCK_STREAM) else end


def port_of(end):
    return end and end.getsockname()[1]


def one_process(folder, low):
    lazy, relro, noplt, other = (ctypes.CDLL(str(folder / name)) for name in LINKS)
    ports.confine((low, low + 2))
    ends = [open_port(library) for library in (lazy, relro, noplt)]
    seen = {
        "confined": [port_of(end) - low for end in ends],
        "used up": open_port(lazy),
        "named": port_of(open_port(lazy, low + 3)) - low,
        "untouched": [port_of(end) - low > 3 for end in (open_port(other), open_port(lazy, 0, socket.SOCK_DGRAM))],
    }
    with socket.create_connection(ends[1].getsockname()) as caller:
        ends[1].accept()[0].close()  # the listener's side hangs up first, which leaves its port in TIME_WAIT
        caller.recv(1)
    ends[1].close()
    return seen | {"after a restart": port_of(open_port(lazy)) - low}


@needs_helper
def test_only_a_backends_listeners_on_port_0_are_moved(folder):
    outcome = run_ranks(one_process, folder, unused_range(4)[0], ranks=1)
    expected = {"confined": [0, 1, 2], "used up": None, "named": 3, "untouched": [True, True], "after a restart": 1}
    assert outcome.values == [expected]
    assert outcome.output.count("every port of port_range") == 1


def racing(folder, chosen):
    import torch.distributed as dist

    dist.init_process_group("gloo")
    library = ctypes.CDLL(str(folder / "libnccl-relro.so"))
    ports.confine(chosen)
    dist.barrier()
    ends = [open_port(library) for _ in range(50)]
    dist.barrier()
    return [port_of(end) for end in ends]


@needs_helper
def test_ranks_that_race_fill_the_range_exactly(folder):
    low, high = unused_range(150)
    taken = run_ranks(racing, folder, (low, high), ranks=3).values
    assert sorted(port for own in taken for port in own) == list(range(low, high + 1))


@pytest.mark.slow
@pytest.mark.parametrize(("compiler", "built"), [("gcc", True), ("/no/such/compiler", False)])
def test_the_package_builds_with_and_without_a_compiler(tmp_path, compiler, built):
    source = tmp_path / "source"
    shutil.copytree(ROOT / "lightning_ddp_guard", source / "lightning_ddp_guard", ignore=shutil.ignore_patterns("*.so"))
    for name in ("pyproject.toml", "setup.py", "MANIFEST.in", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    command = [sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, source]
    subprocess.run(command, env={**os.environ, "CC": compiler}, check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert "lightning_ddp_guard/preflight/network/ports.py" in wheel.namelist()
        assert ("lightning_ddp_guard/preflight/network/_bind.abi3.so" in wheel.namelist()) is built
