import json
import os
import shutil
import subprocess

import pytest

from tests.cluster.hosts import two_hosts


def lack(reason):
    """`nox -s cluster` has installed every part, so there a missing one is a failure."""
    (pytest.fail if os.environ.get("CLUSTER_REQUIRED") else pytest.skip)(reason)


@pytest.fixture(scope="session")
def root():
    if os.geteuid() != 0:
        lack("building hosts out of namespaces needs root")
    if missing := [tool for tool in ("ip", "nft", "unshare", "nsenter", "setpriv") if not shutil.which(tool)]:
        lack(f"not installed: {', '.join(missing)}")
    if subprocess.run(["unshare", "--net", "--mount", "true"]).returncode:
        lack("this machine does not allow new namespaces")


@pytest.fixture
def hosts(root, tmp_path):
    with two_hosts(tmp_path) as pair:
        yield pair


def incident_in(folder):
    [path] = folder.glob("ddp_guard/*/incident.json")
    return json.loads(path.read_text())
