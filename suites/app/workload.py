"""Each framework computes the right result on each free GPU."""

from gpuvalidate import Code, Examined, Fault, Findings, NotApplicable, Note, Root, Settings, Unreadable, check
from gpuvalidate.advice.return_codes import EVERYTHING, PACKAGE
from gpuvalidate.arguments import IfKnown, Lazy
from gpuvalidate.node.access.facts import NotChecked
from gpuvalidate.node.apps.facts import framework_trials
from gpuvalidate.node.apps.model import Application, Package, Request, Trial
from gpuvalidate.node.probes.cuda import Cuda
from gpuvalidate.node.probes.nvml import Nvml
from gpuvalidate.node.probes.probe import ProbedLibrary
from gpuvalidate.node.probes.surveys import kernel_launches
from gpuvalidate.text import counted, some_of

from ..cuda.devices import Device, plan_devices
from .builds import rebuild

FAILED = Code(
    "app.framework-failed",
    "A framework raised an error or crashed, on a GPU that runs our own kernel. The evidence quotes it.",
    action="reconfigure",
    kind="application",
)
WRONG = Code(
    "app.wrong-result",
    "A framework computed a wrong result, on a GPU that computes our own kernel rightly.",
    action="reconfigure",
    kind="application",
)


@check(needs=EVERYTHING | PACKAGE, workload=True, gpu_use="cuda")
def compute(
    node: Root,
    settings: Settings,
    applications: list[Application],
    cuda: Lazy[Cuda],
    libcuda: Lazy[ProbedLibrary],
    nvml: Lazy[IfKnown[Nvml]],
) -> Findings:
    """Each framework of --python imports, and computes a sum, a matrix product and a convolution on each free GPU.

    The last two go through cuBLAS and cuDNN, and plain Python checks the results. A GPU is free as for cuda.kernel, and
    is left out if that kernel fails on it. The frameworks' preallocation is off. Out of memory means busy. A step that
    takes longer than --probe-timeout is undecided.

    Root starts a Python only if no other user can change its files. Otherwise it runs as the user who called sudo, or
    is not checked. Nothing under --container-root or --pid is run.
    """
    app = next((app for app in applications if app.named and not app.root and app.state == "running"), None)
    if not app or not (frameworks := [each for each in app.frameworks if each.for_cuda and not each.lacks_cuda]):
        raise NotApplicable("no framework of a --python on this node")
    devices, left_out = _usable_devices(node, settings, cuda(), libcuda(), nvml())
    if not devices:
        yield Note("nothing computed: no GPU is free")
        raise NotApplicable("no free GPU runs our own kernel")
    untested = []
    for package in frameworks:
        trials = framework_trials(node, Request.of(settings), libcuda(), package.module, tuple(devices))
        if trials.refusal and settings.require_workload:
            raise Unreadable(trials.refusal)
        if trials.refusal:
            raise NotChecked(trials.refusal)
        by_label = {devices[name].label: trial for name, trial in trials.by_device.items()}
        yield from _judge(app, package, by_label)
        _require_answers(package, by_label)
        untested += [label for label, trial in by_label.items() if trial.busy]
    if untested and settings.require_workload:
        raise Unreadable(f"busy, and so untested: {'; '.join(dict.fromkeys(untested))}")
    if len(untested) == len(frameworks) * len(devices):
        yield Note("nothing computed: each GPU is busy")
        raise NotApplicable("each GPU is busy")
    if untested or left_out:
        yield Note(f"{len(set(untested)) + left_out} left out or busy")


def _usable_devices(
    node: Root, settings: Settings, cuda: Cuda, libcuda: ProbedLibrary, nvml: Nvml | None
) -> tuple[dict[str, Device], int]:
    """Return the free devices that run our own kernel, by their names for CUDA, and how many others there are."""
    plan = plan_devices(node, settings, cuda, nvml)
    free = {device.instance.uuid: device for device in plan.free}
    launches = kernel_launches(node, libcuda, tuple(free))
    usable = {name: free[name] for name, launch in launches.items() if not launch.failure and not launch.wrong}
    return usable, len(free) - len(usable) + len(plan.busy) + len(plan.reserved) + len(plan.unknown)


def _judge(app: Application, package: Package, trials: dict[str, Trial]) -> Findings:
    """Yield one fault for the devices on which it failed, and one for those on which it was wrong."""
    subject = app.subject_of(package)
    failed = {label: trial for label, trial in trials.items() if trial.error and not trial.busy}
    wrong = {label: trial for label, trial in trials.items() if trial.wrong}
    if right := [each for each in trials.values() if not (each.failure or each.error or each.wrong)]:
        yield Examined(subject)
        yield Note(f"{package.module} computed on {counted(len(right), 'GPU')}")
    if failed:
        first = next(iter(failed.values()))
        evidence = [*first.error, *first.printed]
        if first.imported:
            evidence.append(f"on {some_of(list(failed), 4)}")
        yield Fault(
            f"{package.title} fails in {first.step}: {first.error[0]}",
            evidence=evidence,
            fix=f"The GPU and the driver work, so correct the package or variable that this error names. If it names"
            f" none: {rebuild(app).lower()} with a fresh install of {package.name}",
            code=FAILED,
            subject=subject,
        )
    if wrong:
        yield Fault(
            f"{package.title} computes a wrong result in {next(iter(wrong.values())).step}",
            evidence=[f"{label}: {trial.wrong}" for label, trial in wrong.items()],
            fix="Run gpuvalidate --load-test 1m, which tells whether the GPU is at fault. If that passes:"
            f" {rebuild(app).lower()} with another release of {package.name}",
            code=WRONG,
            subject=subject,
        )


def _require_answers(package: Package, trials: dict[str, Trial]) -> None:
    for label, trial in trials.items():
        if trial.failure:
            raise Unreadable(
                f"{package.title} did not finish {trial.failure.call} on {label}: {trial.failure.detail}."
                " If its files are only slow to read, raise --probe-timeout"
            )
