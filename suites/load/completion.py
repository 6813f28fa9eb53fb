"""The load test ran to its end, and on which GPUs."""

from gpuvalidate import Examined, Findings, Note, Settings, Unreadable, check
from gpuvalidate.advice.return_codes import EVERYTHING
from gpuvalidate.inventory import Inventory, LoadAccount

from .choice import in_words
from .failures import fault_of
from .outcome import LoadTest
from .speeds import NOT_CALIBRATED


@check(needs=EVERYTHING, workload=True)
def run(settings: Settings, load: LoadTest) -> Findings:
    """Every free GPU works through every round without a hang or an error.

    The report says which GPUs were tested, and which were left. With no free GPU, the run is undecided.
    """
    rounds = len(load.result.rounds)
    tested = [gpu.label for gpu in load.gpus]
    yield Note(f"load on {len(tested)}")
    yield Inventory(load_test=LoadAccount(calibrated=False, rounds=rounds, tested=tested, left=load.left))
    if rounds > 1:
        yield Note(f"worst of {rounds} rounds")
    if load.left:
        yield Note(f"left out {in_words(load.left)}")
    yield NOT_CALIBRATED

    for device, device_run in load.runs():
        if fault := fault_of(device_run, device):
            yield fault
        elif device_run.is_whole:
            yield Examined(device.gpu.subject)
    load.require_whole_load()
    if settings.require_workload:
        _require_everything(load)


def _require_everything(load: LoadTest) -> None:
    """Raise Unreadable if a GPU was left out, or the RDMA run, which is otherwise optional, did not fit."""
    if load.left:
        raise Unreadable(f"--require-workload, but the load test left out {in_words(load.left)}")
    if any(each.rdma_all_reduce and each.rdma_all_reduce.cut_short for each in load.result.rounds):
        raise Unreadable(
            "--require-workload, but the time ran out in load.nccl-rdma: give --load-test a longer duration"
        )
