"""The GPUs' memory and the host's show no early signs of failing. These only warn."""

import re
import shlex

from gpuvalidate import Caution, Code, Examined, Findings, NotApplicable, Root, Settings, check
from gpuvalidate.history.counters import Limit
from gpuvalidate.inventory import HostMemory, Inventory
from gpuvalidate.node.access.optional import if_known
from gpuvalidate.node.kernel.error_counts import uncorrectable_host_errors
from gpuvalidate.node.kernel.log import quote, readable_log
from gpuvalidate.node.kernel.log_filter import MEMORY_ERROR
from gpuvalidate.node.probes.nvml import Gpu, Nvml

from .answers import examined_gpus
from .memory import MANY_REMAPPED_ROWS
from .rates import WITHOUT_AN_UPTIME, Counter, judge_counter

CORRECTED_SINCE_BOOT = Limit(per_minute=10, at_least=10_000)
CORRECTED_SINCE_LAST_RUN = Limit(per_minute=10, at_least=1000)
MANY_ROWS = 63  # as many as the pages that an older GPU can retire
MANY_UNCORRECTABLE_ROWS = 7  # one short of the eight that fill a bank

CORRECTED = Code(
    "health.corrected-ecc",
    "The GPU corrects a flood of memory errors. No data is lost yet, but such memory often fails next.",
    action="inspect-hardware",
    rule=f"It warns above {CORRECTED_SINCE_BOOT.per_minute} a minute, once there are {CORRECTED_SINCE_BOOT.at_least:,}"
    f" since boot or {CORRECTED_SINCE_LAST_RUN.at_least:,} between runs. {WITHOUT_AN_UPTIME} The limits are ours."
    " Meta's GCM fails a GPU at 50 million.",
)
REMAPPED = Code(
    "health.remapped-rows",
    "The GPU has remapped many memory rows, or has a bank with no spare row left.",
    action="inspect-hardware",
    rule="By NVIDIA's RMA policy, remapping fails in a bank that has already remapped eight rows for uncorrectable"
    " errors, and only a failure qualifies the GPU for a return. So it warns of a bank with no spare row, and at"
    f" {MANY_UNCORRECTABLE_ROWS} such rows, which may all be in one bank. That limit is ours. It also warns at"
    f" {MANY_ROWS} remapped rows of either kind, which is DCGM's limit for the retired pages of older GPUs.",
)
HOST_MEMORY = Code(
    "health.host-memory",
    "The host's memory has had an uncorrectable error since boot. The next one may end a job or the node.",
    action="inspect-hardware",
    kind="hardware",
    rule="It warns at one such error in the kernel's EDAC counters or log.",
)

_known_host_errors = if_known(otherwise={})(uncorrectable_host_errors)


def fix_for_wear(gpu: Gpu) -> str:
    """The fix for a sign of wear in a GPU."""
    return (
        "At the next drain, test the GPU with dcgmi diag -r 3 or its vendor's field diagnostic. For the vendor, keep"
        f" the output of: nvidia-smi -q -i {shlex.quote(gpu.selector)}"
    )


@check(required=False)
def corrected_ecc(node: Root, settings: Settings, nvml: Nvml, nvml_gpus: list[Gpu]) -> Findings:
    """No GPU has a flood of corrected ECC errors."""
    for gpu in nvml_gpus:
        if gpu.ecc_corrected is None:
            continue
        counter = Counter(
            name="volatile corrected ECC errors",
            key=f"ecc {gpu.uuid}",
            errors=gpu.ecc_corrected,
            since_boot=CORRECTED_SINCE_BOOT,
            since_last_run=CORRECTED_SINCE_LAST_RUN,
            peers=[each.ecc_corrected for each in nvml.working if each is not gpu and each.ecc_corrected is not None],
        )
        evidence, remember = judge_counter(node, settings, counter)
        yield from remember
        if evidence:
            yield flood_of_corrections(gpu, evidence)
    yield from examined_gpus(nvml_gpus, "corrected ECC errors", "ecc_corrected")


def flood_of_corrections(gpu: Gpu, evidence: list[str]) -> Caution:
    summary = f"{gpu.label} has a flood of corrected ECC errors"
    return Caution(summary, evidence=evidence, fix=fix_for_wear(gpu), code=CORRECTED, subject=gpu.subject)


@check(required=False)
def remapped_rows(nvml_gpus: list[Gpu]) -> Findings:
    """No GPU has remapped many rows, and each memory bank has a spare row left."""
    for gpu in nvml_gpus:
        yield from _many_rows(gpu)
    remapping = [gpu for gpu in nvml_gpus if gpu.remapped_rows is not None]  # health.spare-memory notes the others
    yield from examined_gpus(remapping or nvml_gpus, "remapped rows", "remapped_rows", "remap_failed")


def _many_rows(gpu: Gpu) -> Findings:
    """Warn if the GPU has remapped many rows, or has a bank with no spare row."""
    uncorrectable, corrected = gpu.remapped_rows or 0, gpu.remapped_rows_corrected or 0
    if gpu.remap_failed or uncorrectable >= MANY_REMAPPED_ROWS:  # other checks say more
        return
    if gpu.full_banks or uncorrectable >= MANY_UNCORRECTABLE_ROWS or uncorrectable + corrected >= MANY_ROWS:
        evidence = [f"remapped rows: {uncorrectable} for uncorrectable errors, {corrected} for corrected ones"]
        if gpu.full_banks:
            evidence.append(f"banks with no spare row: {gpu.full_banks}")
        summary = f"{gpu.label} has remapped many memory rows"
        yield Caution(summary, evidence=evidence, fix=fix_for_wear(gpu), code=REMAPPED, subject=gpu.subject)


@check(scope="node", required=False)
def host_memory(node: Root) -> Findings:
    """The host's memory has had no uncorrectable error since boot."""
    logged = [quote(line) for line in readable_log(node) if re.match(MEMORY_ERROR, line)]
    counts = _known_host_errors(node)
    if counts:
        yield Inventory(host_memory=HostMemory(counters={"host_memory_uncorrected": sum(counts.values())}))
    if evidence := [f"{path}: {count}" for path, count in counts.items() if count] + logged[-2:]:
        yield Caution(
            "The host's memory has had uncorrectable errors",
            evidence=evidence,
            fix="Drain the node and have the DIMM replaced. EDAC's lines in dmesg, or the BMC's event log, name it",
            code=HOST_MEMORY,
        )
    elif not uncorrectable_host_errors(node):
        raise NotApplicable("no EDAC driver counts the host's memory errors")
    yield Examined()
