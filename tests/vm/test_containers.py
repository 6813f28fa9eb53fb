"""Containers of the real runc under the real systemd, and the /dev/char links that they need."""

import json

import pytest

from tests.vm.faults import (
    BACK,
    CURRENT,
    DEAD_CARDS,
    DRIVER,
    LIB,
    Fault,
    aside,
    assert_only_dead_cards,
    bring_about,
    carry_out,
    each,
    named,
)

pytestmark = pytest.mark.e2e

CONTAINERD_CONFIG = """version = 2
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
options = {SystemdCgroup = true}
"""
IN_THE_CONTAINER = "runc exec gpu env"
STOP_CONTAINER = "runc delete --force gpu; umount --recursive /run/bundle/rootfs; rm /run/bundle/config.json"

LINKS = Fault("no links", "devchar.links-missing", "", r"195:0 is missing.*runc 1\.1\.5", beside=(DEAD_CARDS,))
LOST_TO_A_RELOAD = Fault("reload", "driver.access-lost-to-reload", "", "/dev/nvidiactl.*Operation not permitted")
NEVER_GRANTED = Fault("not allowed", "driver.access-never-granted", "", "/dev/nvidiactl.*Operation not permitted")
TOO_FEW = Fault(
    "too few",
    "driver.container-gpu-count",
    "",
    "has 0 GPUs or MIG instances, not 3",
    arguments=("--scope", "container", "--expect-gpus", 3, "-k", "allocation"),
)
NOT_INJECTED = Fault(
    "not injected",
    "driver.not-injected",
    aside(f"{CURRENT}/*"),
    "No NVIDIA driver was injected",
    undo=BACK,
    arguments=("--scope", "container"),
)
STALE_PROCESS = Fault(
    "a process holds replaced libraries",
    "driver.stale-process",
    "",
    r"535.* \(deleted\)",
    "",
    beside=(DEAD_CARDS,),
    warning=True,
)
FAULTS = [LINKS, LOST_TO_A_RELOAD, NEVER_GRANTED, TOO_FEW, NOT_INJECTED, STALE_PROCESS]


def start_container(machine, allowed=True):
    """Start a container that shares the machine's files, and is given the GPUs' devices as an engine gives them."""
    machine.run("mkdir -p /run/bundle/rootfs; cd /run/bundle; runc spec; mount --bind / rootfs")
    machine.run("mount --bind /opt/product /run/bundle/rootfs/opt/product")
    spec = machine.read_json("/run/bundle/config.json")
    spec["process"] |= {"terminal": False, "args": ["sleep", "infinity"]}
    spec["root"]["readonly"] = False
    spec["linux"] |= {"cgroupsPath": "system.slice:test:gpu", "devices": []}
    for line in machine.run("stat -c '%n %Hr %Lr' /dev/nvidia{ctl,0,1,-uvm}").splitlines():
        path, major, minor = line.split()
        device = {"type": "c", "major": int(major), "minor": int(minor)}
        spec["linux"]["devices"].append(device | {"path": path})
        spec["linux"]["resources"]["devices"].append(device | {"allow": allowed, "access": "rw"})
    machine.write("/run/bundle/config.json", json.dumps(spec))
    machine.run("runc --systemd-cgroup run --detach --bundle /run/bundle gpu")


def has_access(machine):
    return machine.attempt(f"{IN_THE_CONTAINER} sh -c ': < /dev/nvidiactl'").status == 0


def test_without_the_links_a_reload_takes_a_containers_gpus_and_the_fix_prevents_that(machine):
    machine.run("mkdir -p /etc/containerd; ln -s /opt/product/containerd /usr/bin; rm -f /dev/char/195:*")
    machine.write("/etc/containerd/config.toml", CONTAINERD_CONFIG)
    fix = named(machine.validate(*DRIVER), LINKS)["fix"]

    start_container(machine)
    assert has_access(machine)
    machine.run("systemctl daemon-reload; sleep 10")  # a younger container is taken never to have had access
    assert not has_access(machine)
    named(machine.validate("--scope", "container", *DRIVER, through=IN_THE_CONTAINER), LOST_TO_A_RELOAD)
    machine.run(STOP_CONTAINER)

    carry_out(machine, fix, r"(gpuvalidate .*--fix) \(no drain\).*")
    assert_only_dead_cards(machine.validate(*DRIVER))
    start_container(machine)
    machine.run("systemctl daemon-reload")
    assert has_access(machine)
    machine.run(f"{STOP_CONTAINER}; rm -r /usr/bin/containerd /etc/containerd")


def test_a_container_that_has_the_files_but_was_never_allowed_them(machine):
    start_container(machine, allowed=False)
    outcome = machine.validate("--scope", "container", "--only", "driver.device-cgroup", through=IN_THE_CONTAINER)
    # Under emulation the run can take longer than a container counts as new. The other cause has the same fix.
    assert outcome.codes in ([NEVER_GRANTED.code], [LOST_TO_A_RELOAD.code]), str(outcome)
    assert "no-cgroups=false" in outcome.causes[0]["fix"]
    machine.run(STOP_CONTAINER)


@each([TOO_FEW, NOT_INJECTED])
def test_it_is_named(machine, fault):
    bring_about(machine, fault)


def test_a_process_that_holds_replaced_libraries(machine):
    pid = machine.run(f"LD_PRELOAD={LIB}/libnvidia-ml.so.1 sleep infinity & sleep 2; echo $!").strip()
    machine.run(f"for file in {CURRENT}/libnvidia-ml.so.535*; do cp $file /tmp/new; mv /tmp/new $file; done")
    named(machine.validate(*DRIVER, "--pid", pid), STALE_PROCESS)
    machine.run(f"kill {pid}")
