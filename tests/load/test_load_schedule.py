"""The rounds fill the duration and end within it, on a clock that the test moves."""

import pytest

from gpuvalidate.load import clock, device_run, rounds
from gpuvalidate.load.results import AllReduce, DeviceRun, Order, PeerCopies, Target


class SlowNode:
    """Stands for the time, the guard and the probes, which take the seconds that they are told to."""

    stopped = ""

    def __init__(self, gpus, part_seconds, cuda_start, nccl_start):
        self.gpus, self.part_seconds, self.cuda_start, self.nccl_start = gpus, part_seconds, cuda_start, nccl_start
        self.now = self.own_work = 0.0
        self.starts = []  # the seconds of each round's

    def monotonic(self):
        return self.now

    def as_prober(self, node, order, clock, guard):
        self.clock = clock
        return self

    def not_applicable(self):
        if self.gpus == 1:
            return dict.fromkeys(rounds.SHARED_PARTS, "one GPU")
        return {}

    def work(self, start, seconds):
        self.now += start
        self.starts[-1] += start
        self.clock.tick(at_work=True)
        self.now += seconds
        self.clock.tick(at_work=True)
        assert not self.clock.is_over, "a part was cut short"
        self.clock.tick(at_work=False)

    def devices(self, seconds):
        self.starts.append(0)
        self.work(self.cuda_start, seconds)
        self.own_work += seconds
        return {"gpu": DeviceRun()}

    def peer_copies(self):
        self.work(self.cuda_start, self.part_seconds)
        return PeerCopies()

    def all_reduce(self, rdma):
        self.work(self.cuda_start + self.nccl_start, self.part_seconds)
        return AllReduce()


def run_rounds(monkeypatch, slow, duration):
    monkeypatch.setattr(clock, "time", slow)
    monkeypatch.setattr(rounds, "Prober", slow.as_prober)
    targets = tuple(Target(str(index), index, None, mig=False) for index in range(slow.gpus))
    order = Order(seconds=duration, targets=targets, cuda=None, nvml=None, named_nccl=None, nodes_nccl=None)
    schedule = rounds.RoundRunner(None, order, slow)
    done = [schedule.run_round()]
    while schedule.has_time():
        done.append(schedule.run_round())
    return done


@pytest.mark.parametrize(
    "speeds", [(1, 0, 2, 0), (1, 0, 9, 0), (2, 1, 2, 3), (8, 4, 2, 0), (8, 4, 9, 0), (8, 1, 2, 15), (8, 4, 9, 18)]
)
@pytest.mark.parametrize("duration", [30, 60, 120, 600, 86400])
def test_the_rounds_take_the_duration_besides_their_starts(monkeypatch, duration, speeds):
    slow = SlowNode(*speeds)
    done = run_rounds(monkeypatch, slow, duration)
    excused = min(sum(slow.starts), clock.MOST_EXTENSION)
    assert 0.7 * duration <= slow.now - excused <= duration + clock.GRACE_SECONDS + slow.starts[-1]
    assert slow.own_work >= 0.3 * duration
    assert len(done) > 1 or duration < 120


def test_half_a_minute_loads_the_tensor_cores_of_eight_gpus_for_over_ten_seconds(monkeypatch):
    slow = SlowNode(gpus=8, part_seconds=1, cuda_start=2, nccl_start=15)
    [only] = run_rounds(monkeypatch, slow, 30)
    host_copies = 8 * 0.5
    assert (slow.own_work - host_copies) * (1 - device_run.FP32_ENDS) > 10
    assert only.rdma_all_reduce.is_whole
