"""Hosts made of namespaces: each has its own network, host name, /etc/hosts and process table, and no route out.

A host lives as long as its first process, which dies with pytest. Nothing is changed outside the namespaces.
"""

import contextlib
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

EXAMPLES = Path(__file__).parents[2] / "examples" / "cluster"
JOB = Path(__file__).with_name("job.py")
NO_CAPABILITIES = ("setpriv", "--bounding-set=-all", "--inh-caps=-all", "--no-new-privs")
_KEPT = ("PATH", "LANG", "LD_LIBRARY_PATH", "PYTHONPATH")


def eventually(condition, what, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"not within {seconds} s: {what() if callable(what) else what}"
        time.sleep(0.2)
    return value


def assert_no_python_is_left(hosts):
    """A rank's exit timer is a process of its own, which ends a tick after the rank."""

    def left():
        return [command for host in hosts for command in host.pythons()]

    assert all("_countdown.py" in " ".join(command) for command in left() if command), left()
    eventually(lambda: not left(), left, 5)


class Running:
    def __init__(self, command, env):
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(command, env=env, stdin=subprocess.DEVNULL, stdout=self._log, stderr=self._log)

    @property
    def output(self):
        return os.pread(self._log.fileno(), 10**7, 0).decode(errors="replace")

    @property
    def code(self):
        eventually(lambda: self._process.poll() is not None, lambda: self.output, 240)
        return self._process.returncode

    def succeeds(self):
        assert self.code == 0, self.output
        return self.output

    def fails(self):
        assert self.code != 0, self.output
        return self.output


class Host:
    def __init__(self, number, folder):
        self.name, self.address, self.folder = f"node{number}", f"10.77.0.{number + 1}", folder
        self._hosts_file = folder / f".{self.name}.hosts"
        self.resolves_to(self.address)
        switch = folder / ".nsswitch.conf"
        switch.write_text("passwd: files\ngroup: files\nhosts: files\n")
        self.env = {name: os.environ[name] for name in _KEPT if name in os.environ}
        self.env.update(
            HOME=str(folder), OMP_NUM_THREADS="1", PATH=f"{Path(sys.executable).parent}:{self.env['PATH']}:/usr/sbin"
        )
        namespaces = ("--net", "--uts", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc")
        self._holder = subprocess.Popen(
            ["setpriv", "--pdeathsig=KILL", "unshare", *namespaces, "bash", "-c", "echo up; sleep infinity & wait"],
            stdout=subprocess.PIPE,
        )
        with self._holder.stdout as greeting:
            assert greeting.readline() == b"up\n"
        self.pid = psutil.Process(self._holder.pid).children()[0].pid
        self.sh(
            f"hostname {self.name} && ip link set lo up && mount --bind {shlex.quote(str(self._hosts_file))} /etc/hosts"
            f" && mount --bind {shlex.quote(str(switch))} /etc/nsswitch.conf"
        )

    def resolves_to(self, address):
        """Set what the host's own name means to it; None for nothing."""
        names = {"localhost": "127.0.0.1", "node0": "10.77.0.1", "node1": "10.77.0.2", self.name: address}
        self._hosts_file.write_text("".join(f"{value} {name}\n" for name, value in names.items() if value))

    def start(self, *command, cwd=None, **env):
        enter = ("nsenter", f"--target={self.pid}", "--net", "--uts", "--mount", "--pid")
        place = ("env", f"--chdir={cwd or self.folder}")
        variables = {**self.env, **{name: str(value) for name, value in env.items()}}
        return Running([*enter, *place, *map(str, command)], variables)

    def sh(self, script):
        return self.start("sh", "-c", script).succeeds()

    def firewall(self, action, ports):
        """Let in only `ports`, and `drop` or `reject` the rest as firewalld does."""
        verdict = "reject with icmp type host-prohibited" if action == "reject" else "drop"
        rules = (
            "flush ruleset\ntable ip wall {\n chain input {\n  type filter hook input priority 0;\n"
            f"  iif lo accept\n  ct state established,related accept\n  tcp dport {{ {ports} }} accept\n"
            f"  {verdict}\n }}\n}}\n"
        )
        self.sh(f"echo {shlex.quote(rules)} | nft -f -")

    def pythons(self):
        """The Python processes that run on this host."""
        found = []
        for process in psutil.Process(self.pid).children(recursive=True) + psutil.Process().children(recursive=True):
            with contextlib.suppress(OSError, psutil.Error):
                here = os.readlink(f"/proc/{process.pid}/ns/pid") == os.readlink(f"/proc/{self.pid}/ns/pid")
                if here and "python" in process.name() and process.status() != psutil.STATUS_ZOMBIE:
                    found.append(process.cmdline())
        return found

    def end(self):
        self._holder.kill()
        self._holder.wait()


@contextlib.contextmanager
def two_hosts(folder):
    with contextlib.ExitStack() as stack:
        hosts = []
        for number in range(2):
            hosts.append(Host(number, folder))
            stack.callback(hosts[-1].end)
        link = f"ip link add eth0 netns {hosts[0].pid} type veth peer name eth0 netns {hosts[1].pid}"
        subprocess.run(link.split(), check=True)
        for host in hosts:
            host.sh(f"ip address add {host.address}/24 dev eth0 && ip link set eth0 up")
        yield hosts


def on_both(hosts, *command, **env):
    """Start one process on each host, as a user would by hand."""
    meeting = {"MASTER_ADDR": hosts[0].address, "MASTER_PORT": 29500}
    return [host.start(*command, NODE_RANK=number, **meeting | env) for number, host in enumerate(hosts)]


def results(output):
    """What the ranks of job.py printed."""
    return [json.loads(text) for text in re.findall(r"RESULT (\{.*\})", output)]


def line_at_fault():
    return next(number for number, line in enumerate(JOB.read_text().splitlines(), 1) if "line at fault" in line)
