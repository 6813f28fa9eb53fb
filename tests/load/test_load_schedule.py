"""The rounds fill the duration and end within it, on a clock that the test moves."""

import pytest

from gpuvalidate.node.load import probing, rounds
from gpuvalidate.node.load.results import AllReduce, DeviceRun, Order, PeerCopies, Target


class SlowNode:
    """Stands for the time and for the probes, which take the seconds that they are told to."""

    def __init__(self, gpus, part_seconds, start_seconds):
        self.gpus, self.part_seconds, self.start_seconds = gpus, part_seconds, start_seconds
        self.now = self.own_work = 0.0

    def monotonic(self):
        return self.now

    def as_prober(self, node, order, clock):
        self.clock = clock
        return self

    def not_applicable(self):
        if self.gpus == 1:
            return dict.fromkeys(rounds.SHARED_PARTS, "one GPU")
        return {}

    def devices(self, seconds):
        self.now += self.start_seconds  # CUDA starts again in each round
        self.clock.start()
        self.now += seconds
        self.own_work += seconds
        return {"gpu": DeviceRun()}

    def peer_copies(self):
        self.now += self.part_seconds
        return PeerCopies()

    def all_reduce(self, rdma):
        self.now += self.part_seconds
        return AllReduce()


@pytest.mark.parametrize(
    ("gpus", "part_seconds", "start_seconds"), [(1, 0, 2), (1, 0, 9), (2, 1, 2), (8, 4, 2), (8, 4, 9), (8, 9, 2)]
)
@pytest.mark.parametrize("duration", [30, 60, 120, 600, 86400])
def test_the_rounds_take_about_the_duration(monkeypatch, duration, gpus, part_seconds, start_seconds):
    slow = SlowNode(gpus, part_seconds, start_seconds)
    for module in (rounds, probing):
        monkeypatch.setattr(module, "time", slow)
    monkeypatch.setattr(rounds, "Prober", slow.as_prober)
    targets = tuple(Target(str(index), index, None, mig=False) for index in range(gpus))
    order = Order(seconds=duration, targets=targets, cuda=None, nvml=None, named_nccl=None, nodes_nccl=None)

    schedule = rounds.RoundRunner(None, order)
    done = [schedule.run_round()]
    while schedule.has_time():
        done.append(schedule.run_round())

    assert slow.now <= schedule.clock.cutoff
    assert slow.now >= 0.7 * duration
    assert slow.own_work >= 0.3 * duration
    assert len(done) > 1 or duration < 120
