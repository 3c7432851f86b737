"""Two hosts on one Linux machine: network namespaces that are joined by a cable, and to nothing else."""

import contextlib
import os
import shutil
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

ADDRESSES = ("10.77.0.1", "10.77.0.2")

# Left to itself, UCX notices the shared kernel and bypasses the network.
OVER_TCP = {"UCX_TLS": "tcp,self"}


class Unavailable(Exception):
    """Why there can be no such hosts here."""


@contextlib.contextmanager
def two_hosts(mpiexec: str, directory: Path) -> Iterator[list[str]]:
    """The command with which MPICH's `mpiexec` starts ranks on both. It needs a script in `directory`."""
    ip = shutil.which("ip", path=os.pathsep.join([*os.get_exec_path(), "/usr/sbin", "/sbin"]))
    if ip is None:
        raise Unavailable("the `ip` command (iproute2) is not installed")
    stem = f"hpfpy-{os.urandom(4).hex()}-"
    names = [f"{stem}{number}" for number in (1, 2)]
    commands = [f"netns add {name}" for name in names]
    commands.append(f"link add eth0 netns {names[0]} type veth peer name eth0 netns {names[1]}")
    for name, address in zip(names, ADDRESSES, strict=True):
        commands += [f"-n {name} addr add {address}/24 dev eth0"]
        commands += [f"-n {name} link set {device} up" for device in ("eth0", "lo")]
    shell = directory / "rsh"
    shell.write_text(f'#!/bin/sh\nhost=$1; shift\nexec {ip} netns exec {stem}"${{host##*.}}" sh -c "$*"\n')
    shell.chmod(0o755)
    try:
        for command in commands:
            result = subprocess.run([ip, *command.split()], capture_output=True, text=True)
            if result.returncode:
                raise Unavailable(f"network namespaces are not permitted here: {result.stderr.strip()}")
        # The kernel takes up to a second to report the link as running, and UCX ignores it until then.
        for name in names:
            for _ in range(100):
                if "state UP" in subprocess.check_output([ip, "-n", name, "link", "show", "eth0"], text=True):
                    break
                time.sleep(0.1)
        hosts = ["-launcher", "rsh", "-launcher-exec", str(shell), "-iface", "eth0"]
        yield [ip, "netns", "exec", names[0], mpiexec, *hosts, "-hosts", ",".join(ADDRESSES)]
    finally:
        for name in names:
            subprocess.run([ip, "netns", "delete", name], capture_output=True)
