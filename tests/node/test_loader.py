"""The loader model against the real ld.so and ldconfig, of this machine's glibc and of 2.17."""

import os
import random
import re
import subprocess

import pytest

from gpuvalidate.node.access.facts import Facts, Unreadable
from gpuvalidate.node.access.root import Root
from gpuvalidate.node.driver.libraries import driver_file
from gpuvalidate.node.linking.elf import elf as summary
from gpuvalidate.node.linking.glibc import glibc_release, system_interpreter
from gpuvalidate.node.linking.ldcache import FLAGS, configured_folders, parse_cache
from gpuvalidate.node.linking.loader import Loader
from tests.support import elf, parts
from tests.support.chroot import chroot
from tests.support.node import MULTIARCH

BOTH_GLIBCS = pytest.mark.parametrize("old", [False, True], ids=["this-glibc", "glibc-2.17"])
FOLDERS = ["/opt/a", "/opt/b", "/opt/cached", "/app/lib", "/usr/lib64", "/usr/lib", MULTIARCH]
SEARCH_PATHS = [
    {},
    {},
    {"rpath": "/opt/a"},
    {"runpath": "/opt/a"},
    {"rpath": "$ORIGIN/lib:/opt/b"},
    {"runpath": "$ORIGIN"},
]
NEEDS = {"libtop.so.1": ["libmid.so.1"], "libmid.so.1": ["libleaf.so.1"], "libleaf.so.1": []}


def root_of(tree):
    return Root(str(tree.root), Facts())


def generate(tree, dice):
    tree.system()
    tree.write("/etc/ld.so.conf.d/more.conf", "/opt/cached\n")
    tree.program("/app/run", needed=["libtop.so.1"], **dice.choice(SEARCH_PATHS))
    copies = []
    for name, needed in NEEDS.items():
        for folder in dice.sample(FOLDERS, dice.randint(2, 5)):
            tree.library(f"{folder}/{name}.0", name, needed=needed, **dice.choice(SEARCH_PATHS))
            copies.append(f"{folder}/{name}.0")
    if dice.random() < 0.8:
        tree.ldconfig()
    # After ldconfig, so that the cache is stale about them.
    for path in dice.sample(copies, dice.randint(0, 2)):
        data = (tree / path).read_bytes()
        foreign = data[:18] + b"\x15\0" + data[20:]  # ppc64
        damage = dice.choice(["gone", "gone", "foreign", "foreign", "32-bit", "empty", "text"])
        tree.remove(path)
        if damage != "gone":
            thirty_two = b"\x7fELF\1" + data[5:]
            tree.write(path, {"foreign": foreign, "32-bit": thirty_two, "empty": b"", "text": b"x" * 2000}[damage])
    return ":".join(dice.sample(FOLDERS[:4], dice.randint(0, 2)))


@BOTH_GLIBCS
@pytest.mark.parametrize("seed", range(60))
def test_the_model_agrees_with_ld_so(node, old, seed):
    library_path = generate(node.set(centos7=old), random.Random(seed))
    real = chroot(node, elf.LOADER, "--list", "/app/run", LD_LIBRARY_PATH=library_path)
    load = Loader(root_of(node), library_path).load("/app/run")

    loads = real.returncode == 0 and "not found" not in real.stdout
    assert (not load.failures) == loads, real
    if loads:
        listed = dict(re.findall(r"(lib\S+) => (\S+)", real.stdout))
        assert {name: found.path for name, found in load.libraries.items()} == listed
    elif load.failures[0].kind == "damaged":
        assert load.failures[0].found in real.stderr
    else:
        assert load.failures[0].name in real.stdout + real.stderr


@BOTH_GLIBCS
def test_symbol_versions_agree_with_ld_so(node, old):
    node.set(centos7=old).system()
    node.library("/opt/libnew.so.1", "libnew.so.1", elf.NEEDS_GLIBC_2_27, portable=False)
    node.program("/run", needed=["libnew.so.1"], rpath="/opt")
    real = chroot(node, "/run")
    failures = Loader(root_of(node)).load("/run").failures
    assert [failure.detail for failure in failures] == re.findall(r"version `(\S+)' not found", real.stderr)
    assert bool(failures) == old


@BOTH_GLIBCS
def test_default_folders_and_release_come_from_the_real_files(node, old):
    node.set(centos7=old).system()
    root = root_of(node)
    system = system_interpreter(root)
    searched = chroot(node, elf.LOADER, "--inhibit-cache", "--list", "/usr/bin/sh", LD_DEBUG="libs").stderr
    assert all(re.search(rf"[=:]{folder}[:\t]", searched) for folder in system.folders)
    assert ("/usr/lib64" in system.folders) == old or not os.path.isdir(MULTIARCH)
    assert system.cache == "/etc/ld.so.cache"
    assert glibc_release(root, Loader(root).find("libc.so.6").path) == (
        "2.17" if old else os.confstr("CS_GNU_LIBC_VERSION")[6:]
    )


@pytest.mark.parametrize(
    ("folders", "cache"),
    [
        (["/usr/local/glibc/lib", "/usr/local/glibc/usr/lib"], "/usr/local/glibc/etc/ld.so.cache"),
        (["/x86_64-bottlerocket-linux-gnu/sys-root/usr/lib"], "/etc/ld.so.cache"),
    ],
    ids=["talos", "bottlerocket"],
)
def test_a_loader_built_with_another_prefix(node, folders, cache):
    compiled_in = "".join(f"{folder}/\\0" for folder in folders)
    node.library(elf.LOADER, source=f'const char folders[] = "{compiled_in}", gap[64] = "", cache[] = "{cache}";')
    system = system_interpreter(root_of(node))
    assert (list(system.folders), system.cache) == (folders, cache)


def test_a_path_too_long_to_open_is_never_looked_up(node):
    node.system()
    root, long = root_of(node), "/a" * 500_000
    node.append("/etc/ld.so.conf", f"{long}\ninclude {long}\n")
    loader = Loader(root, library_path=long, preload=long)
    assert loader.find("libc.so.6").via == "default folder"
    assert not loader.find(long)
    assert not loader.load("/usr/bin/sh").failures
    assert loader.load(long).failures
    assert configured_folders(root) == [MULTIARCH]
    assert not driver_file("/lib" + "a_nvidia" * 125_000)
    assert not [label for label in root.facts.recorded() if label.startswith('["stat"') and long in label]


def test_an_endless_library_path_is_refused(node):
    node.system()
    with pytest.raises(Unreadable, match="more than 2000 entries"):
        Loader(root_of(node), ":".join(f"/{number}" for number in range(150_000))).find("libc.so.6")


@pytest.mark.parametrize("form", ["old", "compat", "new"])
def test_every_cache_format_reads_as_ldconfig_prints_it(tmp_path, form):
    cache, ldconfig = tmp_path / "cache", elf.ldconfig()
    subprocess.run([ldconfig, "-X", "-i", "-c", form, "-C", cache], check=True, capture_output=True)
    printed = subprocess.run([ldconfig, "-p", "-C", cache], check=True, capture_output=True, text=True).stdout
    rows = re.findall(r"\t(\S+) \(libc6,(?:x86-64|AArch64)(?:, OS ABI[^)]*)?\) => (\S+)", printed)
    assert len(rows) > 10
    machine = summary(Root("/", Facts()), elf.LOADER).machine
    assert parse_cache(cache.read_bytes(), FLAGS[machine]) == dict(reversed(rows))


@pytest.mark.parametrize("branch", [535, 470])
def test_nvidias_own_files_read_as_readelf_prints_them(branch):
    root = Root(str(parts.nvidia(branch)), Facts())
    for name in root.names("/"):
        command = [parts.program("readelf"), "-dVW", parts.nvidia(branch) / name]
        printed = subprocess.run(command, check=True, capture_output=True, text=True).stdout
        found = summary(root, f"/{name}")
        assert list(found.needed) == re.findall(r"Shared library: \[(.*)\]", printed)
        assert [found.soname] == (re.findall(r"Library soname: \[(.*)\]", printed) or [None])
        assert sorted(sum(found.requires.values(), ())) == sorted(re.findall(r"Name: (\S+)  Flags: none", printed))
