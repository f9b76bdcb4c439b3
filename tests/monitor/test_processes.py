import os
import subprocess
import sys

import pytest

from lightning_ddp_guard.monitor.node.processes import exit_status


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
@pytest.mark.parametrize(("command", "status"), [("kill -9 $$", -9), ("exit 3", 3)])
def test_the_exit_status_is_known_until_the_parent_collects_it(command, status):
    child = subprocess.Popen(["sh", "-c", command])
    os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)
    assert exit_status(child.pid) == status == child.wait()
    assert exit_status(child.pid) is None
    assert exit_status(os.getpid()) is None
