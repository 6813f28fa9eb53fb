"""The scripts in examples/slurm, and gpuvalidate inside a job, under a real Slurm with simulated GPUs."""

import json
import re
import shutil

import pytest

from tests.e2e.kube import PROJECT, wait_for
from tests.gate.slurm.real_slurm import GPUS, Slurm, documented_settings, missing
from tests.support.baseline import SHORT_LOAD_TEST, write_baseline
from tests.support.history import reboot
from tests.support.network import add_adapters, port_down
from tests.support.node import Node
from tests.support.slurm import renumber

pytestmark = pytest.mark.e2e

HERE = "--nodelist=gpu-1"
ECC = "gpuvalidate: health.ecc-errors: GPU 0 has uncorrectable ECC errors"
WRONG = "gpuvalidate: cuda.wrong-result: GPU 1 computes wrong results"
SSH = """#!/bin/sh
until [ "${{1#root@}}" != "$1" ]; do shift; done
[ "$1" = root@gpu-1 ] || exit 255
shift
{during}
exec env -i sh -c "$*"
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    if reason := missing():
        pytest.skip(reason)
    home = tmp_path_factory.mktemp("slurm")
    with Slurm(home) as started:
        started.sound_node = Node(home / "roots/gpu-2").healthy(gpus=GPUS)
        started.configure("gpu-2", started.sound_node)
        yield started
    shutil.rmtree(home / "roots")


@pytest.fixture
def slurm(cluster, node):
    """`node` is gpu-1, and gpu-2 is always sound."""
    cluster.configure("gpu-1", node.healthy(gpus=GPUS))
    yield cluster
    cluster.reset("gpu-1")


def run_job(slurm, script, *options):
    """Run a job on gpu-1 to the end of its epilog, and return what it printed."""
    job = slurm.submit(script, HERE, *options)
    slurm.wait_for_job(job, "COMPLETED")
    return (slurm.home / f"{job}.out").read_text()


def held_job(slurm, *options):
    """Start a job on gpu-1. The function that this returns lets it end, and waits for its epilog."""
    job = slurm.submit("touch $SLURM_JOB_ID.began; until [ -e $SLURM_JOB_ID.end ]; do sleep .2; done", HERE, *options)
    wait_for((slurm.home / f"{job}.began").exists, slurm.logs)

    def end():
        (slurm.home / f"{job}.end").touch()
        slurm.wait_for_job(job, "COMPLETED")

    return end


def test_the_docs_give_the_settings_that_are_tested():
    block = re.search(r"```ini\n(.*?)```", (PROJECT / "docs/how-to/slurm.md").read_text(), re.DOTALL)[1]
    assert dict(line.split("=") for line in block.split()) == documented_settings()


def test_the_prolog_drains_a_broken_node_and_the_job_runs_elsewhere(slurm, node):
    node.nvml(ecc_errors={0: 4})
    job = slurm.wait_for_job(slurm.submit("true", "--gres=gpu:1"), "COMPLETED")
    assert (job["NodeList"], job["Restarts"]) == ("gpu-2", "1")
    assert slurm.reason() == ECC
    (report,) = slurm.reports()
    assert report["causes"][0]["evidence"][0] in slurm.syslog()
    assert report["causes"][0]["fix"] in slurm.syslog()

    node.nvml()
    assert slurm.health_check() == ""
    assert len(slurm.reports()) == 1


def test_a_broken_container_toolkit_drains_nothing(slurm, node, validate):
    node.write("/etc/nvidia-container-runtime/config.toml", "[broken")
    assert validate(node, "--only=toolkit").status == 1
    run_job(slurm, "true", "--gres=gpu:1")
    assert (slurm.health_check(), slurm.syslog()) == ("", "")


def test_a_node_without_gpus_is_drained_only_if_slurm_offers_some_there(slurm, tmp_path):
    bare = Node(tmp_path / "roots/bare").installed(gpus=0)
    for name in ("cpu-1", "gpu-1"):
        slurm.configure(name, bare, **{"expect-gpus": GPUS})
    assert (slurm.health_check("cpu-1"), slurm.syslog()) == ("", "")
    assert slurm.health_check("gpu-1").startswith("gpuvalidate: driver.no-gpu")


def test_a_typo_in_the_config_drains_nothing_and_is_logged(slurm, node):
    slurm.configure("gpu-1", node, **{"expect-gups": 8})
    run_job(slurm, "true", "--gres=gpu:1")
    assert slurm.health_check() == ""
    assert slurm.syslog().count("expect-gups") == 3


def test_only_a_kernel_on_the_bad_gpu_resumes_the_node(slurm, node):
    node.cuda(wrong_result={1: True})
    assert slurm.health_check() == WRONG
    node.nvml(processes={1: 1})  # the run now passes, since it leaves a busy GPU alone
    assert slurm.health_check() == WRONG
    assert "needs cuda.kernel to pass on gpu" in slurm.syslog()
    node.nvml()
    node.cuda()
    assert slurm.health_check() == ""


def test_an_administrators_drain_is_neither_replaced_nor_resumed(slurm, node):
    node.nvml(ecc_errors={0: 4})
    assert slurm.health_check() == ECC
    slurm.run("scontrol", "update", "NodeName=gpu-1", "State=DRAIN", "Reason=new fans on Monday")
    assert slurm.health_check() == "new fans on Monday"
    node.nvml()
    assert slurm.health_check() == "new fans on Monday"


def test_the_epilog_names_a_leaked_process_and_the_node_returns_once_it_is_gone(slurm, node):
    slurm.configure("gpu-1", node, wait="1s")
    end = held_job(slurm, "--gres=gpu:1")
    node.process(7000, "python3", uid=1000)
    node.nvml(processes={0: 1})
    end()
    leaked = "gpuvalidate: health.leaked-process: python3 (pid 7000) is still on GPU 0"
    assert slurm.reason() == slurm.health_check() == leaked
    node.nvml()
    assert slurm.health_check() == ""


def test_the_epilog_gives_a_process_time_to_exit(slurm, node, tmp_path):
    end = held_job(slurm, "--gres=gpu:1")
    calls = tmp_path / "calls"
    calls.touch()
    node.nvml(processes={0: 1}, trace=calls)
    slurm.run("sh", "-c", "for job in *.began; do touch ${job%began}end; done")
    # The second look is the first that waits.
    wait_for(lambda: calls.read_text().count("nvmlSystemGetProcessName") >= 2, slurm.logs)
    node.nvml()
    end()
    assert (slurm.reason(), slurm.syslog()) == ("", "")


def test_the_epilog_ignores_services_and_the_gpus_of_other_jobs(slurm, node):
    end = held_job(slurm, "--gres=gpu:1")
    for pid, name in enumerate(["nvidia-cuda-mps-server", "nv-hostengine", "Xorg", "python3"], start=7000):
        node.process(pid, name)
    node.nvml(processes={0: 3, 1: 4})
    end()
    assert (slurm.reason(), slurm.syslog()) == ("", "")


def test_the_epilog_ignores_a_shared_gpu(slurm, node):
    end = held_job(slurm, "--gres=shard:1")
    node.process(7000, "python3")
    node.nvml(processes=1)
    end()
    assert (slurm.reason(), slurm.syslog()) == ("", "")


def test_a_reboot_through_slurm_leaves_the_drain_ours(slurm, node):
    node.nvml(ecc_errors={0: 4})
    assert slurm.health_check() == ECC
    node.nvml()
    slurm.run("scontrol", "reboot", "gpu-1")
    wait_for(lambda: "reboot issued" in slurm.reason(), slurm.logs)
    slurm.restart_after_reboot("gpu-1")
    assert slurm.health_check() == ""


def test_a_fault_leads_through_a_reboot_to_a_resumed_node_with_no_person(slurm, node):
    slurm.configure("gpu-1", node, reboot=True)
    node.nvml(ecc_errors={0: 4})
    slurm.health_check()
    wait_for(lambda: slurm.reboots("gpu-1"), slurm.logs)
    reboot(node).nvml()
    slurm.restart_after_reboot("gpu-1")
    assert slurm.reason().startswith(ECC)
    assert slurm.health_check() == ""
    run_job(slurm, "true", "--gres=gpu:1")

    node.nvml(ecc_errors={0: 4})
    assert slurm.health_check().startswith("gpuvalidate: needs service, a reboot did not help: health.ecc-errors")
    assert "REBOOT" not in slurm.run("scontrol", "show", "node", "gpu-1")
    assert slurm.reboots("gpu-1") == 1


def test_a_wrong_expectation_drains_one_node_and_taking_it_back_resumes_that(slurm, node):
    slurm.configure("gpu-1", node, **{"expect-gpus": 9})
    slurm.configure("gpu-2", slurm.sound_node, **{"expect-gpus": 9})
    wait_for(lambda: "State=IDLE " in slurm.run("scontrol", "show", "node", "gpu-1"), slurm.logs)
    try:
        job = slurm.wait_for_job(slurm.submit("true", "--gres=gpu:1"), "COMPLETED")
        assert (job["NodeList"], job["Restarts"], slurm.reason("gpu-2")) == ("gpu-2", "1", "")
        assert slurm.reason().startswith("gpuvalidate: driver.gpu-count")
        assert "the node has 4; the cap of 1 drained node is reached" in slurm.syslog()
        slurm.configure("gpu-1", node)
        assert slurm.health_check() == ""
    finally:
        slurm.configure("gpu-2", slurm.sound_node)
        slurm.reset("gpu-2")


def test_during_the_grace_only_the_arriving_task_is_requeued_and_a_dead_port_is_logged_once(slurm, node):
    port = add_adapters(node, 4)[1]
    slurm.configure("gpu-1", node, **{"expect-ports": 4})
    script = "touch task-$SLURM_ARRAY_TASK_ID.ran; sleep 600"
    array = slurm.submit(script, HERE, "--gres=gpu:1", "--array=0-1", "--hold")
    slurm.run("scontrol", "release", f"{array}_0")
    wait_for((slurm.home / "task-0.ran").exists, slurm.logs)
    port_down(node, port)
    slurm.run("scontrol", "release", f"{array}_1")  # the last task has the array's own id
    wait_for(lambda: "The job is requeued" in slurm.syslog(), slurm.logs)
    slurm.wait_for_job(f"{array}_1", "PENDING")
    assert (slurm.reason(), slurm.job(f"{array}_0")["JobState"]) == ("", "RUNNING")
    assert not (slurm.home / "task-1.ran").exists()

    slurm.configure("gpu-1", node)
    slurm.run("scancel", array)
    slurm.wait_until_no_job_is_left()
    assert slurm.health_check() == ""
    assert slurm.syslog().count("WARNING network.port-down") == 1
    assert "network.port-down" in [each["code"] for report in slurm.reports() for each in report["warnings"]]


def test_inside_a_job_only_its_gpus_run_a_kernel_and_hidden_ones_do_no_harm(slurm, node, tmp_path):
    held_job(slurm, "--gres=gpu:1")
    # The real cgroup denies the device files. The stand-in for NVML must be told to refuse those GPUs.
    view = Node(tmp_path / "roots/job").healthy(gpus=GPUS)
    view.nvml(nvmlDeviceGetHandleByIndex_v2={0: 4, 3: 4})
    plain = f"gpuvalidate --host-root={view.root} --expect-gpus={GPUS} --json=- 2>/dev/null"
    refusal, _, printed = run_job(slurm, f"cat /dev/nvidia3; {plain}", "--gres=gpu:2").partition("\n")
    assert refusal.endswith("Operation not permitted")
    report = json.loads(printed)
    assert (report["verdict"], report["scope"], report["warnings"]) == ("pass", "node", [])
    assert report["inventory"]["workload_uuids"] == [node.uuid(1), node.uuid(2)]


def test_inside_a_job_whose_gpus_are_all_visible_only_its_own_run_a_kernel(slurm, node):
    held_job(slurm, "--gres=gpu:1")
    # Leave the job's cgroup, as if the site had not set ConstrainDevices.
    script = f"echo $$ >/sys/fs/cgroup/devices/tasks; gpuvalidate --host-root={node.root} --json=- 2>/dev/null"
    assert json.loads(run_job(slurm, script, "--gres=gpu:1"))["inventory"]["workload_uuids"] == [node.uuid(1)]


def test_we_place_slurms_numbers_as_slurmd_does(slurm, node):
    renumber(node, [2, 3, 1, 0])
    allowed = "for file in /dev/nvidia[0-3]; do test -r $file && echo $file; done"
    plain = f"gpuvalidate --host-root={node.root} --json=- 2>/dev/null"
    script = f"{allowed}; echo $$ >/sys/fs/cgroup/devices/tasks; {plain}"
    printed = slurm.run("srun", "--nodelist=gpu-2", "--gres=gpu:3", "sh", "-c", script)
    assert printed.split()[:3] == ["/dev/nvidia0", "/dev/nvidia2", "/dev/nvidia3"]
    report = json.loads(printed[printed.index("{") :])
    assert report["inventory"]["workload_uuids"] == [node.uuid(index) for index in (0, 1, 3)]


def test_the_prolog_drains_from_inside_the_jobs_cgroup(slurm, node):
    """Our Slurm lacks PrologFlags=RunInJob, so the job runs the script itself."""
    end = held_job(slurm, "--gres=gpu:1")
    began = slurm.home / "breaks"
    script = f"touch {began}; until [ ! -e {began} ]; do sleep .2; done; "
    job = slurm.submit(f"{script} SLURM_SCRIPT_CONTEXT=prolog_slurmd /etc/slurm/prolog.sh", HERE, "--gres=gpu:1")
    wait_for(began.exists, slurm.logs)
    node.nvml(nvmlDeviceGetHandleByIndex_v2={0: 4, 2: 4, 3: 4})
    node.cuda(wrong_result={1: True})
    began.unlink()
    slurm.wait_for_job(job, "FAILED")
    assert slurm.reason() == WRONG
    end()


def test_the_srun_recipe_tests_whole_nodes(slurm, node):
    each = f"gpuvalidate --host-root={node.root} --node-name=$SLURMD_NODENAME --json=reports/$SLURMD_NODENAME.json"
    slurm.run("mkdir", "reports")
    slurm.run("srun", "-N2", "--ntasks-per-node=1", f"--gres=gpu:{GPUS}", "sh", "-c", each)
    slurm.run("gpuvalidate", "merge", "reports", "--expect-nodes=2")
    for path in slurm.home.glob("reports/*"):
        assert json.loads(path.read_text())["inventory"]["workload"]["tested"] == GPUS


def accept(slurm, node, nodes="gpu-1", baseline=(), during=""):
    """Run the recipe, and return its output. A stand-in for ssh reaches gpu-1 alone, and first runs `during`."""
    ssh = slurm.home / "bin/ssh"
    ssh.write_text(SSH.format(during=during))
    ssh.chmod(0o755)
    script = [PROJECT / "examples/accept/slurm.sh", GPUS, nodes, f"--host-root={node.root}"]
    return slurm.run("sh", "-c", '"$@" 2>&1; echo "status $?"', "-", "env", SHORT_LOAD_TEST, *baseline, *script)


def test_a_new_node_is_resumed_only_once_it_is_accepted(slurm, node):
    write_baseline(node, slurm.home / "baseline.json")
    baseline = ["GPUVALIDATE_BASELINE=baseline.json"]
    node.cuda(host_gbs=20)  # all of its GPUs are slow alike, which only the baseline can show
    assert "host-to-device" in accept(slurm, node, baseline=baseline).partition("cause")[2]
    assert slurm.health_check() == "acceptance test"
    node.cuda()
    printed = accept(slurm, node, baseline=baseline)
    assert (slurm.reason(), "are accepted" in printed, printed.endswith("status 0\n")) == ("", True, True), printed


def test_a_new_node_that_does_not_answer_is_not_accepted(slurm, node):
    try:
        assert "1 passed, 1 failed" in accept(slurm, node, "gpu-[1-2]")
        assert slurm.reason("gpu-1") == slurm.reason("gpu-2") == "acceptance test"
    finally:
        slurm.reset("gpu-2")


def test_accepting_keeps_a_drain_that_an_administrator_made_meanwhile(slurm, node):
    printed = accept(slurm, node, during="scontrol update NodeName=gpu-1 State=DRAIN Reason=fans")
    assert ("PASS" in printed, "accepted" in printed, printed.endswith("status 1\n")) == (True, False, True), printed
    assert slurm.reason() == "fans"
