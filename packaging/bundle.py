#!/usr/bin/env python3
"""Build the portable bundle: gpuvalidate with its own Python, for any Linux with glibc 2.17 or later.

Needs pip, a C compiler with a static libc, and access to PyPI and conda-forge.
A build for another architecture needs its cross compiler, such as aarch64-linux-gnu-gcc, and no emulator.
"""

import argparse
import asyncio
import importlib.metadata
import os
import platform
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path
from typing import NamedTuple

PROJECT = Path(__file__).resolve().parent.parent
CONSTRAINTS = PROJECT / "constraints.txt"
SOURCES = ("pyproject.toml", "README.md", "LICENSE*", "gpuvalidate", "plugins", "suites")
COMMANDS = ("gpuvalidate", "nvidia-validator")

GLIBC = "2.17"
PYTHON = "3.13"
STDLIB = f"lib/python{PYTHON}"
# The libraries behind the standard modules that we keep.
CONDA_PINS = {
    "bzip2": "1.0.8",
    "libexpat": "2.8.5",
    "libffi": "3.7.0",
    "libgcc": "16.2.0",
    "liblzma": "5.8.3",
    "libmpdec": "4.0.0",
    "libuuid": "2.42.4",
    "libzlib": "1.3.2",
    "openssl": "3.6.5",
}
LIBRARIES = ("bz2", "crypto", "expat", "ffi", "gcc_s", "lzma", "mpdec", "ssl", "uuid", "z")
UNUSED_STDLIB = (
    *("config-*", "curses", "ensurepip", "idlelib", "pydoc_data", "sqlite3", "test", "tkinter", "turtle*", "venv"),
    *("_curses*", "_sqlite3*", "_test*", "_tkinter*", "_xxtest*", "readline*", "xx*", "__pycache__"),
)
# The Kubernetes client's asyncio twin and its HTTP stack: over a third of the whole.
UNUSED_PACKAGES = ("kubernetes/aio", "aio*", "frozenlist*", "multidict*", "propcache*", "yarl*")
MUST_IMPORT = "ctypes, gzip, lzma, ssl, kubernetes, msgspec, prometheus_client, pynvml, pytest, xdist, yaml"


class Architecture(NamedTuple):
    name: str
    conda_platform: str
    python: str

    @property
    def is_native(self) -> bool:
        return self.name == platform.machine()

    @property
    def conda_pins(self) -> dict[str, str]:
        return {"python": self.python, **CONDA_PINS}

    def tool(self, name: str) -> str:
        """The command of gcc or strip that works on this architecture's files."""
        if not self.is_native:
            return f"{self.name}-linux-gnu-{name}"
        if name == "gcc":
            return os.environ.get("CC", "cc")
        return name


ARCHITECTURES = {
    "x86_64": Architecture("x86_64", "linux-64", f"{PYTHON}.16"),
    "aarch64": Architecture("aarch64", "linux-aarch64", f"{PYTHON}.15"),
}


def run(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def pip(*arguments: str | Path) -> str:
    return run(sys.executable, "-m", "pip", "--disable-pip-version-check", *arguments)


def pip_install(target: Path, *arguments: str | Path) -> None:
    pip("install", "--quiet", "--no-compile", "--constraint", CONSTRAINTS, "--target", target, *arguments)


def trust_what_pip_trusts() -> None:
    """Behind a proxy with its own certificate authority, conda-forge needs the same bundle as PyPI."""
    for line in pip("config", "list").splitlines():
        key, _, value = line.partition("=")
        if key.endswith(".cert"):
            os.environ.setdefault("SSL_CERT_FILE", value.strip("'"))


async def fetch_python(architecture: Architecture, prefix: Path, cache: Path) -> None:
    import rattler

    oldest_system = [
        rattler.GenericVirtualPackage(rattler.PackageName(name), rattler.Version(version), rattler.BuildString("0"))
        for name, version in {"__glibc": GLIBC, "__linux": "3.10", "__unix": "0"}.items()
    ]
    specs = [f"{name}=={version}" for name, version in architecture.conda_pins.items()]
    specs.append(f"python_abi * *_cp{PYTHON.replace('.', '')}")  # not the free-threaded build
    platforms = [architecture.conda_platform, "noarch"]
    records = await rattler.solve(["conda-forge"], specs, platforms=platforms, virtual_packages=oldest_system)
    # OpenSSL reads its config below the compiled-in prefix, so that must be a path that only root can create.
    await rattler.install(
        records, prefix, cache_dir=cache, show_progress=False, alternative_target_prefix="/opt/gpuvalidate/python"
    )


def add_python(architecture: Architecture, tree: Path, scratch: Path) -> None:
    prefix, cache, python = scratch / "conda", scratch / "conda-cache", tree / "python"
    asyncio.run(fetch_python(architecture, prefix, cache))
    shutil.copytree(prefix / STDLIB, python / STDLIB, ignore=shutil.ignore_patterns(*UNUSED_STDLIB))
    (python / "bin").mkdir()
    shutil.copy(prefix / "bin/python3", python / "bin")
    for name in LIBRARIES:
        for library in prefix.glob(f"lib/lib{name}.so.*"):
            shutil.copy(library, python / "lib", follow_symlinks=False)
    modules = python.glob(f"{STDLIB}/lib-dynload/*.so")
    libraries = [path for path in python.glob("lib/*.so.*") if not path.is_symlink()]
    run(architecture.tool("strip"), "--strip-unneeded", python / "bin/python3", *modules, *libraries)
    shutil.copytree(prefix / "share/licenses", tree / "licenses")
    for name, version in architecture.conda_pins.items():
        for licenses in cache.glob(f"**/{name}-{version}-*/info/licenses"):
            shutil.copytree(licenses, tree / "licenses" / name, dirs_exist_ok=True)


def python_to_build_with(architecture: Architecture, tree: Path, scratch: Path) -> Path:
    """A Python of the bundle's version that runs here. Bytecode is the same on every architecture."""
    if architecture.is_native:
        return tree / "python/bin/python3"
    asyncio.run(fetch_python(ARCHITECTURES[platform.machine()], scratch / "native", scratch / "conda-cache"))
    return scratch / "native/bin/python3"


def add_dependencies(architecture: Architecture, python: Path, tree: Path, scratch: Path) -> None:
    packages = tree / "python" / STDLIB / "site-packages"
    read = "import sys, tomllib; print(*tomllib.load(open(sys.argv[1], 'rb'))['project']['dependencies'], sep='\\n')"
    requirements = run(python, "-IBc", read, PROJECT / "pyproject.toml").splitlines()
    # On the bundled interpreter, pip judges version markers for it. --platform refuses wheels that need a newer glibc.
    run(
        *(python, "-IB", scratch / "tools/pip", "--disable-pip-version-check", "install", "--quiet", "--no-compile"),
        *("--constraint", CONSTRAINTS, "--target", packages, "--only-binary=:all:"),
        *("--platform", f"manylinux2014_{architecture.name}", *requirements),
    )
    for pattern in ("bin", *UNUSED_PACKAGES):
        for path in packages.glob(pattern):
            shutil.rmtree(path)
    compile_bytecode(python, tree / "python" / STDLIB)
    if architecture.is_native:
        run(python, "-IBc", f"import {MUST_IMPORT}")


def compile_bytecode(python: Path, folder: Path) -> None:
    """Unchecked, so that it stays valid in a copy that loses the modification times."""
    run(python, "-IBm", "compileall", "-qf", "-j0", "--invalidation-mode=unchecked-hash", folder)


def add_product(python: Path, tree: Path, scratch: Path) -> None:
    packages = tree / "python" / STDLIB / "site-packages"
    source, installed = scratch / "source", scratch / "installed"
    source.mkdir()  # A copy, because setuptools would reuse stale files from the project's build/.
    for path in (path for pattern in SOURCES for path in PROJECT.glob(pattern)):
        (shutil.copytree if path.is_dir() else shutil.copy)(path, source / path.name)
    os.environ["PYTHONPATH"] = str(scratch / "tools")
    pip_install(installed, "--no-deps", "--no-build-isolation", source)
    (tree / "libexec").mkdir(exist_ok=True)
    for command in COMMANDS:
        (tree / "libexec" / command).write_text((installed / "bin" / command).read_text().partition("\n")[2])
    shutil.rmtree(installed / "bin")
    for old in packages.glob("gpuvalidate*"):
        shutil.rmtree(old)
    shutil.copytree(installed, packages, dirs_exist_ok=True, ignore=shutil.ignore_patterns("direct_url.json"))
    compile_bytecode(python, packages / "gpuvalidate")


def add_entry_point(architecture: Architecture, tree: Path) -> None:
    (tree / "bin").mkdir(exist_ok=True)
    program, alias = (tree / "bin" / command for command in COMMANDS)
    run(architecture.tool("gcc"), "-Os", "-static", "-s", "-Wall", "-o", program, PROJECT / "packaging/entry.c")
    alias.unlink(missing_ok=True)
    alias.symlink_to(program.name)


def owned_by_root(member: tarfile.TarInfo) -> tarfile.TarInfo:
    member.uid = member.gid = 0
    member.uname = member.gname = "root"
    member.mode = 0o755 if member.mode & 0o100 else 0o644
    return member


def pack(architecture: Architecture, tree: Path, folder: Path) -> Path:
    (metadata,) = tree.glob(f"python/{STDLIB}/site-packages/gpuvalidate-*.dist-info")
    version = importlib.metadata.Distribution.at(metadata).version
    folder.mkdir(parents=True, exist_ok=True)
    tarball = folder / f"gpuvalidate-{version}-linux-{architecture.name}.tar.gz"
    with tarfile.open(tarball, "w:gz", compresslevel=6, format=tarfile.GNU_FORMAT) as archive:
        archive.add(tree, "gpuvalidate", filter=owned_by_root)
    return tarball


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arch", choices=ARCHITECTURES, default=platform.machine(), help="default: this machine's")
    parser.add_argument("--output", type=Path, default=PROJECT / "dist", help="folder for the tarball (default: dist)")
    parser.add_argument("--tree", type=Path, help="build in this folder and make no tarball")
    parser.add_argument("--only", choices=("runtime", "product"), help="with --tree: one half, for an image layer")
    options = parser.parse_args()
    if options.only and not options.tree:
        parser.error("--only needs --tree")
    if options.tree and options.only != "product" and options.tree.exists():
        parser.error(f"{options.tree} exists already")
    if options.only == "product" and not (options.tree / "python").is_dir():
        parser.error(f"{options.tree} holds no runtime")
    if platform.machine() not in ARCHITECTURES:
        parser.error(f"cannot build on {platform.machine()}")
    for tool in map(ARCHITECTURES[options.arch].tool, ("gcc", "strip")):
        if not shutil.which(tool):
            parser.error(f"{tool} is not installed")
    return options


def main() -> None:
    options = parse_options()
    architecture = ARCHITECTURES[options.arch]
    os.umask(0o022)
    trust_what_pip_trusts()
    os.environ["PIP_ROOT_USER_ACTION"] = "ignore"
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        tree = (options.tree or scratch / "gpuvalidate").resolve()
        tools = ("setuptools",) if options.only == "product" else ("-r", PROJECT / "packaging/requirements.txt")
        pip_install(scratch / "tools", *tools)
        sys.path.insert(0, str(scratch / "tools"))
        if options.only != "product":
            add_python(architecture, tree, scratch)
        python = python_to_build_with(architecture, tree, scratch)
        if options.only != "product":
            add_dependencies(architecture, python, tree, scratch)
        if options.only != "runtime":
            add_product(python, tree, scratch)
            add_entry_point(architecture, tree)
        print(tree if options.tree else pack(architecture, tree, options.output))


if __name__ == "__main__":
    try:
        main()
    except subprocess.CalledProcessError as error:
        sys.exit(f"bundle: exit status {error.returncode} from {' '.join(map(str, error.cmd))}")
