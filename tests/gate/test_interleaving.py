"""Fleet runs, a watcher, busy GPUs, restarts and API errors in a seeded order never reopen a broken node."""

import contextlib
import copy
import random

import pytest

from gpuvalidate.gate.kubernetes.gating import Gate
from gpuvalidate.gate.kubernetes.steady_gate import SteadyGate
from gpuvalidate.kube.api import Api, ApiError
from gpuvalidate.kube.nodes import UPGRADE_STATE, slim
from tests.support.apiserver import gpu_node
from tests.support.gpu_reports import run_on
from tests.support.marks import shown

STEPS = 400
FAULTS = [(kind, slot) for kind in ("wrong", "ecc") for slot in (0, 1)]


class World:
    """One node. Each fault gets a new number when it appears, so that one which comes back is another fault."""

    def __init__(self, server, api, seed):
        self.server, self.api, self.random = server, api, random.Random(seed)
        self.node = server.add("nodes", gpu_node("gpu-1"))
        self.faults, self.numbers, self.busy = {}, 0, []
        self.told = set()  # the faults that a gate has accepted, and that must keep the node closed
        self.jobs, self.watch_run = [], None
        self.reopenings = 0
        self.restart_watcher()

    def observe(self, **options):
        """The report of a run that begins now, and the faults that it shows."""
        slots = {kind: [slot for each, slot in self.faults if each == kind] for kind in ("wrong", "ecc")}
        report = run_on(busy=self.busy, **slots, **options)
        found = {("wrong" if "wrong" in cause.code else "ecc", int(cause.subject[9:11])) for cause in report.causes}
        return report, {self.faults[fault] for fault in found}

    def break_a_gpu(self):
        if self.faults and self.random.random() < 0.9:  # a second fault would hide a wrong decision on the first
            return
        self.numbers += 1
        self.faults.setdefault(self.random.choices(FAULTS, weights=[3, 3, 1, 1])[0], self.numbers)

    def repair(self):
        self.faults.clear()

    def shift_work(self):
        self.busy = self.random.sample([0, 1], self.random.choice([0, 1, 1, 2]))

    def upgrade_or_reboot(self):
        labels = self.node["metadata"]["labels"]
        if not labels.pop(UPGRADE_STATE, None) and self.random.random() < 0.3:
            labels[UPGRADE_STATE] = "drain-required"
        self.node["status"]["nodeInfo"] = {"bootID": str(self.random.random())}
        self.server.add("nodes", self.node)

    def disturb_the_api(self):
        """Fail one of the next calls, or change the Node just before it."""
        countdown, status = [self.random.randrange(5)], self.random.choice([503, 403, None, "conflict"])

        def before(_):
            countdown[0] -= 1
            if countdown[0] == -1 and status == "conflict":
                self.server.add("nodes", self.node)
            elif countdown[0] == -1:
                self.server.faults.append(status)

        self.server.before = before

    def start_job(self):
        options = {"kernel": self.random.random() < 0.8, "released": self.random.random() < 0.3}
        self.jobs.append((slim(copy.deepcopy(self.node)), *self.observe(**options)))

    def finish_job(self):
        if not self.jobs:
            return
        before, report, faults = self.jobs.pop(self.random.randrange(len(self.jobs)))
        cached = self.random.choice([before, slim(copy.deepcopy(self.node))])
        with contextlib.suppress(ApiError):
            Gate(self.api, publish=True, taint=True).apply(report, cached, before)
            self.told |= faults

    def restart_watcher(self):
        self.workload = self.random.random() < 0.5
        self.watcher = SteadyGate(Gate(self.api, True, True, hold=self.random.random() < 0.5), "gpu-1")
        self.watch_run = None

    def step_watcher(self):
        """Begin a run or end it, as the watcher does."""
        run, self.watch_run = self.watch_run, None
        if self.watcher.busy():
            return
        if not run:
            self.watcher.begin_run()
            self.watch_run = self.observe(kernel=self.workload or self.watcher.needs_kernel)
            return
        was_closed = "failed" in shown(self.node)
        self.watcher.add(run[0])
        if was_closed and not self.watcher.trouble:
            self.told |= run[1]

    def step(self):
        weights = {
            self.break_a_gpu: 0.9,
            self.repair: 0.8,
            self.shift_work: 5,
            self.upgrade_or_reboot: 0.7,
            self.disturb_the_api: 2,
            self.start_job: 5,
            self.finish_job: 7,
            self.restart_watcher: 0.7,
            self.step_watcher: 16,
        }
        [action] = self.random.choices(list(weights), list(weights.values()))
        was_tainted = "failed" in shown(self.node)
        action()
        reopened = was_tainted and "failed" not in shown(self.node)
        self.reopenings += reopened
        if self.told & set(self.faults.values()):
            assert not reopened, action.__name__
            assert not shown(self.node).startswith("True"), action.__name__


@pytest.mark.parametrize("seed", range(8))
def test_a_broken_node_is_never_reopened_and_a_repaired_one_is(server, seed):
    with Api(str(server.kubeconfig), retry_seconds=0) as api:
        world = World(server, api, seed)
        for _ in range(STEPS):
            world.step()
        assert world.told
        assert world.reopenings
        server.before, server.faults = lambda _: None, []
        world.node["metadata"]["labels"].pop(UPGRADE_STATE, None)
        Gate(api, publish=True, taint=True).apply(run_on())
    assert shown(world.node) == "True"
