"""The GPUs have joined their NVLink fabric. Until they have, nvidia-smi looks well and cuInit gives 802."""

import pynvml

from gpuvalidate import GPU, SOME_GPU, Caution, Code, Examined, Fault, Findings, NotApplicable, Root, Settings, check
from gpuvalidate.arguments import IfKnown, Lazy
from gpuvalidate.node.driver.layout import Driver
from gpuvalidate.node.kernel.loaded import LoadedModule
from gpuvalidate.node.logs.services import quoted_log
from gpuvalidate.node.logs.sources import FABRIC_MANAGER
from gpuvalidate.node.probes.cuda import SYSTEM_NOT_READY, Cuda
from gpuvalidate.node.probes.nvml import Gpu, Nvml
from gpuvalidate.node.probes.surroundings import fabric_is_partitioned

from ..health.answers import examined_gpus
from .fabric_health import has_fabric_fault
from .fabric_manager import SERVICE, STOPPED, ManagerProblem, managed_board, manager_problem

NOT_READY = Code(
    "cuda.fabric-not-ready",
    "GPUs have not joined the NVLink fabric, and the fabric manager either runs or lives elsewhere: outside this"
    " container, on the hypervisor, or in the rack's switch trays.",
    action="wait",
    rule="It is raised when cuInit gives 802, or a GPU's fabric state is 'not started', 'in progress' or failed. 'In"
    " progress' is no finding if CUDA starts afterwards. Without persistence mode it only warns, unless CUDA gives"
    " 802: our own probe starts the GPUs, and they then join the fabric again.",
)
NOT_JOINED = ManagerProblem(
    "The GPUs have not joined the NVLink fabric",
    evidence=[],
    fix=f"Give it time with --wait 5m. Then, where the fabric manager runs: journalctl -u {SERVICE}",
    code=NOT_READY,
    heals=True,
)
PENDING = {
    pynvml.NVML_GPU_FABRIC_STATE_NOT_STARTED: "not started",
    pynvml.NVML_GPU_FABRIC_STATE_IN_PROGRESS: "in progress",
}
STATUS_JUDGED_ELSEWHERE = (None, pynvml.NVML_SUCCESS, pynvml.NVML_ERROR_NOT_SUPPORTED)  # by cuda.fabric-health
GPUS_SHOWN = 2


class FabricState:
    """What NVML and CUDA show of the fabric."""

    def __init__(self, node: Root, settings: Settings, nvml: Nvml, cuda: Cuda | None) -> None:
        self.members = [gpu for gpu in nvml.working if gpu.fabric_state]
        self.cuda_started = bool(cuda and not cuda.failure)
        self.refusal = _refusal(node, nvml, cuda)
        self.outside = [gpu for gpu in self.members if gpu.is_among(settings.gpus) and self._is_outside(gpu)]
        if self.symptoms and settings.scope == "node" and fabric_is_partitioned(node):
            self._excuse_waiting()

    def _excuse_waiting(self) -> None:
        """Drop the symptoms of GPUs that only wait.

        In a partitioned fabric, a GPU waits by design until its partition is activated.
        """
        self.refusal = None
        self.outside = [gpu for gpu in self.outside if gpu.fabric_state not in PENDING]

    def _is_outside(self, gpu: Gpu) -> bool:
        """Whether this GPU should have joined the fabric, and has not."""
        if gpu.fabric_state not in PENDING:
            return gpu.fabric_status not in STATUS_JUDGED_ELSEWHERE
        if gpu.virtualization == pynvml.NVML_GPU_VIRTUALIZATION_MODE_HOST_VGPU:
            return False
        # CUDA started after NVML looked, and it does not start before the GPUs have joined.
        return not (self.cuda_started and gpu.fabric_state == pynvml.NVML_GPU_FABRIC_STATE_IN_PROGRESS)

    @property
    def symptoms(self) -> list[str]:
        """The evidence that GPUs are outside the fabric. Empty if none is."""
        lines = [f"{gpu.label}: fabric {_state_in_words(gpu)}" for gpu in self.outside[:GPUS_SHOWN]]
        if len(self.outside) > GPUS_SHOWN:
            lines.append(f"and {len(self.outside) - GPUS_SHOWN} more GPUs")
        if self.refusal:
            lines.insert(0, self.refusal)
        return lines

    @property
    def may_be_starting(self) -> bool:
        """Whether the GPUs may only be joining just now.

        Without persistence mode, our own look starts the GPUs, and they then register with the fabric again.
        """
        in_progress = pynvml.NVML_GPU_FABRIC_STATE_IN_PROGRESS
        return not self.refusal and all(
            gpu.fabric_state == in_progress and gpu.persistence is False for gpu in self.outside
        )

    def is_down(self, on_board: bool) -> bool:
        """Whether work fails now. Otherwise a problem only matters when the fabric manager next starts."""
        if self.refusal:
            return True
        if self.outside and (on_board or not self.cuda_started):
            return True
        return not self.cuda_started and all(gpu.fabric_state in PENDING for gpu in self.members)


@check(breaks=GPU)
def fabric(
    node: Root,
    settings: Settings,
    nvml: Nvml,
    driver: IfKnown[Driver],
    cuda_answer: IfKnown[Cuda],
    module: Lazy[LoadedModule | None],
) -> Findings:
    """GPUs behind NVSwitches have joined the fabric, under a fabric manager of the driver's version.

    The fabric manager is judged in node scope, where NVSwitches are on the PCI bus or the node has a whole B200 or B300
    board. A problem with it fails if CUDA cannot work now, and warns if it only matters at the manager's next start.

    With FABRIC_MODE 1 or 2, a GPU stays outside the fabric until its partition is activated. That is no finding.
    """
    board = problem = None
    if driver and settings.scope == "node" and (loaded := module()):
        board = managed_board(node, nvml)
        if board:
            problem = manager_problem(node, driver, loaded.version, nvml)
    state = FabricState(node, settings, nvml, cuda_answer)
    if problem:
        yield _finding(node, problem, state, board)
    elif state.symptoms:
        yield _finding(node, NOT_JOINED, state, board)
    if board:
        yield Examined()
    if state.members or not board:
        yield from _examined_members(nvml, settings, state)


def _examined_members(nvml: Nvml, settings: Settings, state: FabricState) -> Findings:
    """Where no GPU tells a fabric state, only CUDA's error 802 shows a fault. So a CUDA that starts is the proof."""
    try:
        yield from examined_gpus(_may_have_a_fabric(nvml, settings), "NVLink fabric state", "fabric_state")
    except NotApplicable:
        if not state.cuda_started:
            raise
        yield Examined()


def _may_have_a_fabric(nvml: Nvml, settings: Settings) -> list[Gpu]:
    """Return the selected GPUs, without those that say that they support no fabric."""
    none = pynvml.NVML_GPU_FABRIC_STATE_NOT_SUPPORTED
    return [gpu for gpu in nvml.working if gpu.fabric_state != none and gpu.is_among(settings.gpus)]


def _finding(node: Root, problem: ManagerProblem, state: FabricState, board: str | None) -> Fault:
    """Return the problem as a fault if work fails now, and otherwise as a warning."""
    evidence = [*problem.evidence, *state.symptoms]
    if board:
        evidence.append(board)
    fix = problem.fix
    if logged := quoted_log(node, FABRIC_MANAGER):
        evidence += logged
        if problem.code in (STOPPED, NOT_READY):  # these do not say why
            fix = f"First correct what the fabric manager's quoted errors name. {fix}"
    kind: type[Fault] = Caution
    if state.is_down(on_board=bool(board)) and not (problem is NOT_JOINED and state.may_be_starting):
        kind = Fault
    heals = problem.heals and kind is Fault  # a warning may return at every look, and would use up --wait
    return kind(problem.summary, evidence=evidence, fix=fix, code=problem.code, subject=SOME_GPU, heals=heals)


def _refusal(node: Root, nvml: Nvml, cuda: Cuda | None) -> str | None:
    """CUDA's error 802, unless another check explains it."""
    if not (cuda and cuda.failure and cuda.failure.code == SYSTEM_NOT_READY):
        return None
    if nvml.confidential_ready is False or has_fabric_fault(node, nvml):
        return None
    return str(cuda.failure)


def _state_in_words(gpu: Gpu) -> str:
    return PENDING.get(gpu.fabric_state) or f"registration failed with status {gpu.fabric_status}"
