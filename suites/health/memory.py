"""Each GPU's memory is sound."""

from gpuvalidate import GPU, Caution, Code, Fault, Findings, Root, Settings, check
from gpuvalidate.advice.return_codes import REPORT_IT, reset
from gpuvalidate.node.kernel.xids import xids_if_readable
from gpuvalidate.node.probes.nvml import Gpu

from .answers import examined_gpus
from .xids import clearing_its_xids

MOST_RETIRED_PAGES = 63
MANY_RETIRED_PAGES = 60
MANY_REMAPPED_ROWS = 512
REPLACE = "Drain the node and have the GPU replaced; its vendor will want the output of nvidia-bug-report.sh"

ECC = Code(
    "health.ecc-errors",
    "The GPU has had uncorrectable memory errors since its last reset.",
    action="reset-gpu",
    rule="It fails at one such error.",
)
PENDING_REMAP = Code(
    "health.pending-remap",
    "A bad memory row stays in use until the GPU is reset.",
    action="reset-gpu",
    rule="It fails.",
)
PENDING_RETIREMENT = Code(
    "health.pending-retirement",
    "A bad memory page is retired only when the GPU is reset.",
    action="reset-gpu",
    rule="It only warns.",
)
WORN_OUT = Code(
    "health.memory-worn-out",
    "The GPU can set no more bad memory aside, by remapping or by retiring it.",
    action="inspect-hardware",
    rule=f"It fails when a row remapping has failed, or at {MOST_RETIRED_PAGES} retired pages, which is DCGM's limit.",
)
WEARING = Code(
    "health.memory-wearing",
    "The GPU has passed a limit of remapped rows, retired pages or SRAM errors, but still works.",
    action="inspect-hardware",
    rule=f"It warns at {MANY_REMAPPED_ROWS} rows remapped for uncorrectable errors, or when the driver says that its"
    f" threshold for SRAM errors is exceeded. It also warns at {MANY_RETIRED_PAGES} retired pages, shortly before the"
    " GPU can retire no more.",
)
INFOROM = Code(
    "health.inforom-corrupt",
    "The GPU's InfoROM, which records its bad memory, fails its checksum.",
    action="inspect-hardware",
    rule="It only warns.",
)


@check(needs=GPU, breaks=GPU)
def ecc(node: Root, settings: Settings, nvml_gpus: list[Gpu]) -> Findings:
    """No GPU has had an uncorrectable ECC error since its last reset. Corrected and older ones do not count."""
    for gpu in nvml_gpus:
        if gpu.ecc_errors:
            fault = Fault(
                f"{gpu.label} has uncorrectable ECC errors",
                evidence=[f"volatile uncorrected ECC errors: {gpu.ecc_errors}", *_logged(node, gpu)],
                fix=reset(gpu.selector),
                code=ECC,
                subject=gpu.subject,
            )
            yield clearing_its_xids(node, settings, fault, gpu)
    yield from examined_gpus(nvml_gpus, "ECC errors", "ecc_errors")


@check(breaks=GPU)
def spare_memory(node: Root, settings: Settings, nvml_gpus: list[Gpu]) -> Findings:
    """Each GPU has set its bad rows and pages aside, and can go on doing so."""
    for gpu in nvml_gpus:
        if finding := _worn_out(node, gpu) or _awaits_reset(node, settings, gpu):
            yield finding
    yield from examined_gpus(nvml_gpus, "remapped rows or retired pages", "remap_failed", "retired_pages")


def _worn_out(node: Root, gpu: Gpu) -> Fault | None:
    """Return a fault if the GPU can set no more bad memory aside."""
    if gpu.remap_failed:
        summary = f"{gpu.label} failed to remap a bad memory row"
        evidence = ["row remapping failure occurred: yes", *_logged(node, gpu)]
    elif (gpu.retired_pages or 0) >= MOST_RETIRED_PAGES:
        summary = f"{gpu.label} can retire no more memory pages"
        evidence = [f"retired pages: {gpu.retired_pages}, of at most {MOST_RETIRED_PAGES}"]
    else:
        return None
    return Fault(summary, evidence=evidence, fix=REPLACE, code=WORN_OUT, subject=gpu.subject)


def _awaits_reset(node: Root, settings: Settings, gpu: Gpu) -> Fault | None:
    """Return a finding if a bad row or page stays in use until the GPU is reset."""
    if gpu.remap_pending:
        fault = Fault(
            f"{gpu.label} needs a reset to remap a bad memory row",
            evidence=["row remapping pending: yes", *_logged(node, gpu)],
            fix=reset(gpu.selector),
            code=PENDING_REMAP,
            subject=gpu.subject,
            needs=GPU,
        )
        return clearing_its_xids(node, settings, fault, gpu)
    if gpu.retirement_pending:
        return Caution(
            f"{gpu.label} needs a reset to retire a bad memory page",
            evidence=["page retirement pending: yes"],
            fix=reset(gpu.selector),
            code=PENDING_RETIREMENT,
            subject=gpu.subject,
        )
    return None


@check(required=False)
def wear(nvml_gpus: list[Gpu]) -> Findings:
    """No GPU is near the end of its memory's life, and each one's record of that is intact."""
    for gpu in nvml_gpus:
        evidence = []
        if gpu.sram_worn:
            evidence.append("SRAM error threshold exceeded: yes")
        if (gpu.remapped_rows or 0) >= MANY_REMAPPED_ROWS:
            evidence.append(f"rows remapped for uncorrectable errors: {gpu.remapped_rows}")
        if MANY_RETIRED_PAGES <= (gpu.retired_pages or 0) < MOST_RETIRED_PAGES:  # then it is worn out
            evidence.append(f"retired pages: {gpu.retired_pages}, of at most {MOST_RETIRED_PAGES}")
        if evidence:
            yield Caution(
                f"The memory of {gpu.label} is wearing out",
                evidence=evidence,
                fix=f"Plan for it: {REPLACE}",
                code=WEARING,
                subject=gpu.subject,
            )
        if gpu.inforom_corrupt:
            yield Caution(
                f"The InfoROM of {gpu.label} is corrupt",
                evidence=["nvmlDeviceValidateInforom returned 14 (NVML_ERROR_CORRUPTED_INFOROM)"],
                fix=f"At the next drain, power-cycle the node. {REPORT_IT}",
                code=INFOROM,
                subject=gpu.subject,
            )
    yield from examined_gpus(nvml_gpus, "memory wear", "sram_worn", "remapped_rows", "inforom_corrupt")


def _logged(node: Root, gpu: Gpu) -> list[str]:
    """The first few Xids of this GPU that still matter, as evidence."""
    own = [xid for xid in xids_if_readable(node) if xid.address == gpu.address]
    return [xid.evidence for xid in own if xid.kind != "harmless" and not xid.superseded][:3]
