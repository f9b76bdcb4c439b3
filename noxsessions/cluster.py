"""Start-up on real parts: hosts made of namespaces, nftables, SLURM, submitit, Ray, libnccl and torchrun."""

import os
import shutil
import subprocess
from pathlib import Path

import nox

from noxsessions import group, install, install_project, run_tests

_SLURM = ("slurmd", "slurmctld", "slurm-client", "slurm-wlm-basic-plugins", "munge")
_TOOLS = ("iproute2", "nftables", "util-linux", "hostname", "gcc")
_TESTS = ("tests/cluster", "tests/integrations/test_ray.py")
_APT = ("apt-get", "-qq", "-o", "DPkg::Lock::Timeout=300")


@nox.session
def cluster(session: nox.Session) -> None:
    """Needs root on Debian or Ubuntu, where it installs packages with apt."""
    if not hasattr(os, "geteuid") or os.geteuid() != 0:
        session.skip("building hosts out of network namespaces needs root")
    if not shutil.which("apt-get"):
        session.skip("SLURM and nftables are installed with apt-get, which is not here")
    if subprocess.run(["unshare", "--net", "--mount", "true"]).returncode:
        session.skip("this machine does not let root make namespaces")
    # Not create_tmp(), which moves TMPDIR here: the paths of SLURM's sockets would pass the limit of 108 bytes.
    slurm = Path(session.virtualenv.location, "slurm").absolute()
    _install_system(session, slurm)
    ray = nox.project.load_toml("pyproject.toml")["project"]["optional-dependencies"]["ray"]
    install_project(session, *ray, *group("cluster", "pytest"))
    install(session, "--no-deps", "nvidia-nccl-cu13<=2.32.7")
    env = {"SLURM_ROOT": str(slurm), "CLUSTER_REQUIRED": "1"}
    by_file = "--dist=loadfile"  # a file's tests share one cluster, and mostly wait for it
    run_tests(session, by_file, "-m", "cluster or not cluster", *(session.posargs or _TESTS), workers=3, env=env)


def _install_system(session: nox.Session, slurm: Path) -> None:
    """SLURM is unpacked, not installed: no daemon starts, and Lightning finds no srun to warn of in other runs."""
    env = {"DEBIAN_FRONTEND": "noninteractive"}
    session.run_install(*_APT, "update", external=True)
    needs = subprocess.run(["apt-cache", "depends", "--important", *_SLURM], capture_output=True, text=True, check=True)
    libraries = {line.split()[1] for line in needs.stdout.splitlines() if line.strip().startswith("Depends: lib")}
    session.run_install(
        *_APT,
        "install",
        "-y",
        "--no-install-recommends",
        "--no-upgrade",
        *_TOOLS,
        *sorted(libraries),
        external=True,
        env=env,
    )
    slurm.mkdir(exist_ok=True)
    with session.chdir(slurm):
        session.run_install(*_APT, "download", *_SLURM, external=True)
        for package in sorted(Path().glob("*.deb")):
            session.run_install("dpkg", "-x", str(package), ".", external=True)
