from tests.support.command import validate
from tests.support.history import reboot, remove_gpu
from tests.support.twins import twins


@twins("driver.gpu-missing", clues=["had 2 GPUs", "0000:28:00.0, GPU-c0ffee00"], fix="gpuvalidate accept --state-dir /")
def test_a_gpu_is_gone_after_a_reboot(node, broken, tmp_path):
    state = ["--state-dir", tmp_path / "state"]
    validate(node.healthy(), *state, "--only", "driver.remembered-gpus")
    reboot(node)
    if broken:
        remove_gpu(node)
    else:  # replaced by another
        node.replace("/proc/driver/nvidia/gpus/0000:28:00.0/information", "c0ffee00", "decaf000")
    return state


def test_a_history_that_cannot_be_placed_in_time_is_listed_as_not_checked(node, tmp_path):
    (node.healthy() / "/proc/uptime").unlink()
    outcome = validate(node, "--state-dir", tmp_path / "state", "-m", "driver and not workload")
    assert outcome.status == 0, outcome
    assert outcome.check("driver.remembered-gpus")["unchecked"], outcome
