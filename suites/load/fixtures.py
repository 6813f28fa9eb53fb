"""The fixtures that run the load test, once for all of its checks."""

import contextlib
import functools
import logging
from collections.abc import Callable

from msgspec.structs import replace

from gpuvalidate import Caution, Missing, NotApplicable, Root, Settings, Unreadable, fact
from gpuvalidate.arguments import IfKnown, Lazy, fixture
from gpuvalidate.load.results import LOAD_TEST_MARGIN, NCCL, LoadResult, Order, Target
from gpuvalidate.node.access.facts import Facts, NotRecorded
from gpuvalidate.node.access.optional import if_known, if_recorded
from gpuvalidate.node.driver.layout import Driver
from gpuvalidate.node.driver.libraries import NVML, Libraries
from gpuvalidate.node.kernel.loaded import LoadedModule
from gpuvalidate.node.probes.answers import Failure
from gpuvalidate.node.probes.cuda import Cuda
from gpuvalidate.node.probes.nvml import Gpu, Nvml
from gpuvalidate.node.probes.probe import ProbedLibrary, library_to_probe

from ..cuda.allocation import given_to
from ..cuda.devices import Device
from ..driver.nvml_fixtures import completed_survey, usable_survey
from .choice import choose_devices, in_words
from .outcome import LoadTest

log = logging.getLogger(__name__)
SHARED_PARTS = ("peer_copies", "all_reduce", "rdma_all_reduce")


@fixture()
def unwanted_parts(wanted_fixtures: set[str]) -> tuple[str, ...]:
    """The parts of the load test that no selected check asks for."""
    return tuple(part for part in SHARED_PARTS if f"load_with_{part}" not in wanted_fixtures)


@fixture(probes=True)
def load(
    node: Root,
    settings: Settings,
    unwanted_parts: tuple[str, ...],
    cuda: Lazy[Cuda],
    nvml: Lazy[IfKnown[Nvml]],
    driver: Lazy[Driver],
    libcuda: Lazy[ProbedLibrary],
) -> LoadTest:
    """What the load test found. A node that was asked for it and can have none is undecided."""
    if not settings.load_test:
        raise NotApplicable("needs --load-test")
    if settings.run_limit <= settings.load_test + LOAD_TEST_MARGIN:
        raise Unreadable(
            f"--timeout {settings.run_limit:g}s is too short for --load-test {settings.load_test:g}s,"
            f" which may take {LOAD_TEST_MARGIN} s more"
        )
    started = _started(cuda)
    survey = nvml()
    devices, left = choose_devices(node, settings, started, survey)
    if not devices:
        raise Unreadable(f"--load-test, but no GPU is free: {in_words(left) or 'none was found'}")
    if left:
        log.warning("load test: left out %s", in_words(left))
    order = _order(node, settings, devices, driver(), libcuda(), survey)
    taken = functools.partial(_taken, node, settings, devices, survey)
    return LoadTest(devices, left, survey, _result(node, order, unwanted_parts, taken))


@fixture()
def load_with_peer_copies(load: LoadTest) -> LoadTest:
    """`load`, which has this part only if a selected check asks for it. So for the next two."""
    return load


@fixture()
def load_with_all_reduce(load: LoadTest) -> LoadTest:
    return load


@fixture()
def load_with_rdma_all_reduce(load: LoadTest) -> LoadTest:
    return load


@fixture()
def nvml_after_load(
    load: LoadTest, node: Root, settings: Settings, module: LoadedModule | None, driver: Driver
) -> Nvml:
    """As `nvml`, from what NVML said after the test."""
    if not load.nvml:
        raise NotApplicable("there is no NVML to ask")
    if not (survey := load.result.survey):
        if not load.result.survey_asked:
            raise NotRecorded("the capture does not hold the GPUs' health after the load")
        raise Unreadable("NVML could not be asked after the load, as when --timeout leaves no time for it")
    survey = completed_survey(node, settings, _with_dropped_gpus(survey, load.nvml), has_module=bool(module))
    return usable_survey(node, settings, driver, survey)


def _with_dropped_gpus(after: Nvml, before: Nvml) -> Nvml:
    """Return the survey in which a GPU that NVML no longer lists is one that does not answer."""
    if after.failure or len(after.gpus) >= len(before.gpus):
        return after
    listed = {gpu.uuid for gpu in after.gpus}
    gone = Failure("nvmlDeviceGetCount", None, "it is no longer listed")
    dropped = [
        Gpu(index=gpu.index, address=gpu.address, uuid=gpu.uuid, failure=gone)
        for gpu in before.working
        if gpu.uuid not in listed
    ]
    return replace(after, gpus=after.gpus + dropped)


def _started(cuda: Lazy[Cuda]) -> Cuda:
    """Return the `cuda` fixture. A load test was asked for, so what only skips other checks is undecided here."""
    try:
        return cuda()
    except NotApplicable as reason:
        raise Unreadable(f"--load-test, but no kernel can run: {reason}") from None
    except Missing as missing:
        if isinstance(missing.fault, Caution):
            raise Unreadable(f"--load-test, but no kernel can run: {missing}. {missing.fault.fix}") from None
        raise


def _order(
    node: Root, settings: Settings, devices: list[Device], driver: Driver, libcuda: ProbedLibrary, nvml: Nvml | None
) -> Order:
    """Return what the load test shall do: for how long, on which devices, with which libraries."""
    nvml_library = None
    if nvml:
        nvml_library = library_to_probe(node, driver, NVML, settings.scope == "container")
    return Order(
        seconds=settings.load_test,
        targets=tuple(_target(device, devices) for device in devices),
        cuda=libcuda,
        nvml=nvml_library,
        named_nccl=settings.nccl_library,
        nodes_nccl=_nodes_nccl(node, driver),
    )


def _target(device: Device, chosen: list[Device]) -> Target:
    gpu, gpu_instance = device.gpu, device.instance.gpu_instance
    sharing = 1
    if gpu_instance is not None:
        sharing = sum(each.gpu is gpu and each.instance.gpu_instance == gpu_instance for each in chosen)
    return Target(device.instance.uuid, gpu.index or 0, gpu.address, mig=bool(gpu.mig), sharing=sharing)


def _taken(node: Root, settings: Settings, devices: list[Device], nvml: Nvml | None) -> str | None:
    """Return in words that a scheduler has by now given one of these GPUs to a pod or a job, or None."""
    if settings.scope != "node":
        return None
    now = node.with_facts(Facts())
    for device in devices:
        with contextlib.suppress(Unreadable):  # a checkpoint that is being written, say, is read again in a moment
            if holder := given_to(now, settings, device.gpu, nvml, by_name=True):
                return f"{device.gpu.label} was allocated to {holder}"
    return None


@if_known(otherwise=None)
def _nodes_nccl(node: Root, driver: Driver) -> str | None:
    """Return the path of the node's NCCL, or None.

    The driver's loader knows a container's LD_LIBRARY_PATH, but may be that of a driver container.
    """
    if path := driver.path(NCCL):
        return path
    if found := Libraries(node).find(NCCL):
        return found.path
    return None


def _result(node: Root, order: Order, left_out: tuple[str, ...], taken: Callable[[], str | None]) -> LoadResult:
    """Run the load test without the parts that no selected check needs, or take its result from the capture."""
    from gpuvalidate.load.rounds import run_load_test  # late, so that a plain run does not pay for it

    @fact
    def load_result(node: Root, order: Order) -> LoadResult:
        return run_load_test(node, order, taken)

    # A replay of fewer checks than were captured takes the whole test's result.
    recorded_result = if_recorded(otherwise=None)(load_result)
    return recorded_result(node, replace(order, left_out=left_out)) or load_result(node, order)
