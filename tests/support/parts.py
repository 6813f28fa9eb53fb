"""Real parts to test against. Each function gives a path, or skips the test that asked.

Tests never download: `python -m tests.support.parts` fetches everything, once.
"""

import functools
import os
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import pytest

from tests.support.cache import CACHE, cached

NVIDIA_PACKAGES = {
    535: ["libnvidia-ml1", "libcuda1", "libnvidia-ptxjitcompiler1", "nvidia-smi"],
    470: [
        "libnvidia-tesla-470-ml1",
        "libnvidia-tesla-470-cuda1",
        "libnvidia-tesla-470-ptxjitcompiler1",
        "nvidia-tesla-470-smi",
    ],
}

# Each real engine's Debian suite and packages. sid moves, so tests ask a program for its version.
ENGINE_PACKAGES = {
    "containerd-1.6": ("bookworm", ["containerd"]),
    "containerd-1.7": ("trixie", ["containerd"]),
    "containerd-2": ("sid", ["containerd"]),
    "docker-26": ("trixie", ["docker.io", "libc6"]),
    "docker-new": ("sid", ["docker.io"]),
    "podman-5": ("trixie", ["podman", "libc6", "libsubid5", "libgpgme11t64", "libassuan9", "libgpg-error0"]),
}


def nvidia(branch=535):
    """A folder of NVIDIA's own libnvidia-ml, libcuda and JIT compiler, with their SONAME links, and nvidia-smi."""
    return _fetched(f"nvidia-{branch}")


def nvidia_version(branch=535):
    return next(nvidia(branch).glob("libnvidia-ml.so.*.*")).name.removeprefix("libnvidia-ml.so.")


def old_glibc():
    """CentOS 7's glibc 2.17 as a sysroot: lib64/, sbin/ldconfig, usr/."""
    return _fetched("glibc-2.17")


def has_old_glibc():
    return (CACHE / "parts/glibc-2.17").exists()


def ptxas():
    return _fetched("ptxas")


def engine(name, command):
    """The words that start a program of a key of ENGINE_PACKAGES. One that came with a glibc runs on that."""
    home = _fetched(name)
    path = next(home.glob(f"usr/*bin/{command}"))
    loader = next(home.glob("usr/lib/*-linux-gnu/ld-linux*"), None)
    if loader:
        return [loader, "--library-path", loader.parent, path]
    return [path]


def program(name):
    """A program that the system's packages provide, such as containerd, promtool or chromium."""
    found = shutil.which(name, path=f"{os.environ.get('PATH', os.defpath)}:/usr/sbin:/sbin")
    return Path(found) if found else pytest.skip(f"{name} is not installed")


def _fetched(name):
    path = CACHE / "parts" / name
    return path if path.exists() else pytest.skip(f"{name} is not fetched: run python -m tests.support.parts")


def _run(*command, cwd=None):
    subprocess.run([str(word) for word in command], cwd=cwd, check=True, capture_output=True, text=True)


def _private_apt(work, suite, component):
    """Options that show apt one component of a Debian suite, leaving the system's own lists alone."""
    home = work / f"apt-{suite}-{component}"
    folders = {"Etc::SourceParts": "sources", "Etc::SourceList": "none", "State::Lists": "lists", "Cache": "."}
    options = [f"-oDir::{key}={home / name}" for key, name in folders.items()]
    if not home.exists():
        (home / "sources").mkdir(parents=True)
        (home / "lists/partial").mkdir(parents=True)
        source = Path("/etc/apt/sources.list.d/debian.sources").read_text().split("\n\n")[0]
        source = re.sub(r"(?m)^Suites:.*", f"Suites: {suite}", source)
        source = re.sub(r"(?m)^Components:.*", f"Components: {component}", source)
        (home / "sources/debian.sources").write_text(f"{source}\n")
        _run("apt-get", *options, "-oAcquire::Languages=none", "update")
    return options


def _unpack(packages, apt_options, target):
    target.mkdir()
    _run("apt-get", *apt_options, "download", *packages, cwd=target)
    for package in list(target.glob("*.deb")):
        _run("dpkg", "-x", package, target)
        package.unlink()


def _fetch_engine(name, target, work):
    suite, packages = ENGINE_PACKAGES[name]
    _unpack([f"{package}/{suite}" for package in packages], _private_apt(work, suite, "main"), target)


def _fetch_nvidia(branch, target, work):
    unpacked = work / str(branch)
    _unpack(NVIDIA_PACKAGES[branch], _private_apt(work, "bookworm", "non-free"), unpacked)
    target.mkdir()
    for file in (unpacked / "usr/lib").rglob("*"):
        if file.name == "nvidia-smi" or ".so." in file.name:
            shutil.copy(file, target, follow_symlinks=False)


def _fetch_old_glibc(target, work):
    _run("micromamba", "create", "-yq", "-c", "conda-forge", "--no-deps", "-p", work / "env", "sysroot_linux-64=2.17")
    sysroot = work / "env/x86_64-conda-linux-gnu/sysroot"
    shutil.copytree(sysroot, target, symlinks=True, ignore=shutil.ignore_patterns("locale", "share", "gconv"))


def _fetch_ptxas(target, work):
    _run(sys.executable, "-m", "pip", "download", "--no-deps", "-d", work, "nvidia-cuda-nvcc-cu12==12.9.86")
    with zipfile.ZipFile(next(work.glob("*.whl"))) as wheel:
        target.write_bytes(wheel.read("nvidia/cuda_nvcc/bin/ptxas"))
    target.chmod(0o755)


FETCHERS = {
    "glibc-2.17": _fetch_old_glibc,
    "nvidia-535": lambda target, work: _fetch_nvidia(535, target, work),
    "nvidia-470": lambda target, work: _fetch_nvidia(470, target, work),
    "ptxas": _fetch_ptxas,
    **{name: functools.partial(_fetch_engine, name) for name in ENGINE_PACKAGES},
}


def main():
    status = 0
    with tempfile.TemporaryDirectory() as work:
        for name, fetch in FETCHERS.items():
            try:
                print(cached(f"parts/{name}", lambda target, fetch=fetch: fetch(target, Path(work))), flush=True)
            except (OSError, subprocess.CalledProcessError) as error:
                print(f"cannot fetch {name}: {getattr(error, 'stderr', None) or error}", file=sys.stderr)
                status = 1
    return status


if __name__ == "__main__":
    sys.exit(main())
