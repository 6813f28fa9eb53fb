"""arm64 on an x86-64 machine: Debian's cross compiler and qemu-user.

python -m tests.support.arm64            fetches the one part that no installable package has, ldconfig
python -m tests.support.arm64 DIRECTORY  lays out a healthy arm64 node there
"""

import os
import platform
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.support import cache, parts

SYSROOT = Path("/usr/aarch64-linux-gnu")
LDCONFIG = "parts/ldconfig-arm64"
# Since Linux 6.7 a user namespace has a binfmt_misc of its own, so the machine's is left alone.
REGISTER_QEMU = """mount -t binfmt_misc none /proc/sys/fs/binfmt_misc
    cat /usr/lib/binfmt.d/qemu-aarch64.conf > /proc/sys/fs/binfmt_misc/register
    exec "$@" """
IN_A_NAMESPACE = ["unshare", "--map-root-user", "--mount", "sh", "-ec", REGISTER_QEMU, "-"]


def require():
    """Skip the test unless arm64 programs can be built and run here."""
    parts.program("aarch64-linux-gnu-gcc")
    parts.program("qemu-aarch64-static")
    if not (cache.CACHE / LDCONFIG).exists():
        pytest.skip("arm64's ldconfig is not fetched: run python -m tests.support.arm64")
    if subprocess.run([*IN_A_NAMESPACE, "true"], capture_output=True).returncode:
        pytest.skip("needs user namespaces with their own binfmt_misc")


def emulated(*command):
    """Run a command where every arm64 program starts under qemu."""
    environment = os.environ | {"QEMU_LD_PREFIX": str(SYSROOT)}
    return subprocess.run([*IN_A_NAMESPACE, *command], capture_output=True, text=True, env=environment)


def healthy_node(directory):
    """In a process of its own, because the node builders learn the architecture as they are imported."""
    subprocess.run([sys.executable, "-m", __name__, directory], cwd=Path(__file__).parents[2], check=True)


def _script(path, command):
    path.write_text(f'#!/bin/sh\nexec {command} "$@"\n')
    path.chmod(0o755)


def _lay_out(directory, tools):
    _script(tools / "gcc", "aarch64-linux-gnu-gcc")
    _script(tools / "ldconfig", f"qemu-aarch64-static {cache.CACHE / LDCONFIG}")
    os.environ["PATH"] = f"{tools}:{os.environ['PATH']}"
    real_ldconfig = cache.CACHE / LDCONFIG
    cache.CACHE /= "arm64"
    platform.machine = lambda: "aarch64"

    from tests.support import elf
    from tests.support.node import H100, Node

    elf.glibc = lambda old=False: {soname: SYSROOT / "lib" / soname for soname in elf.GLIBC_SONAMES}
    node = Node(directory).healthy(model=H100, gpus=1, version="570.124.06")
    node.copy(real_ldconfig, "/usr/sbin/ldconfig")


def _fetch_ldconfig(target, work):
    (work / "lists/partial").mkdir(parents=True)
    options = ["-oAPT::Architecture=arm64", "-oAPT::Architectures=arm64", f"-oDir::State::Lists={work}/lists"]
    options += [f"-oDir::Cache={work}", "-oDir::State::status=/dev/null"]
    subprocess.run(["apt-get", "-qq", *options, "update"], check=True)
    subprocess.run(["apt-get", "-qq", *options, "download", "libc-bin"], cwd=work, check=True)
    subprocess.run(["dpkg", "-x", next(work.glob("*.deb")), work / "unpacked"], check=True)
    shutil.copy(work / "unpacked/sbin/ldconfig", target)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as work:
        if sys.argv[1:]:
            _lay_out(sys.argv[1], Path(work))
        else:
            print(cache.cached(LDCONFIG, lambda target: _fetch_ldconfig(target, Path(work))))
