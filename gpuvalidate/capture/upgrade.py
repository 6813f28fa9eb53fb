"""Bring an older capture to today's form, once, as it is opened. The rules know nothing of older forms.

The names here are those that old files hold. They stay as they are when a field or a fact is added.
"""

import contextlib
import signal
from collections.abc import Iterator
from typing import Any

import msgspec

from gpuvalidate.inventory import Inventory
from gpuvalidate.node.access.facts import Facts, Unreadable, label, split_label
from gpuvalidate.node.access.programs import banner
from gpuvalidate.node.access.root import Root
from gpuvalidate.node.kernel.log_filter import CUT, Message, needed
from gpuvalidate.node.kernel.module_files import module_on_disk, module_path, unindexed_module
from gpuvalidate.node.kernel.module_rules import module_rules
from gpuvalidate.node.probes.surroundings import sees_every_process
from gpuvalidate.node.system.machine import platform
from gpuvalidate.report.model import Report

Entries = dict[str, Any]  # by label

# What each build asked NVML, of the system and of each GPU.
FIRST_ASKED = """cuda_version gpus index address uuid name capability virtualization licensed compute_mode persistence
    mig mig_pending instances ecc_errors sram_worn remapped_rows remap_pending remap_failed retired_pages
    retirement_pending inforom_corrupt recovery_action clock_events temperature nvlinks fabric_state fabric_status"""
ALSO_ASKED_SINCE_TIMING = """start_seconds confidential confidential_ready serial vbios device_id memory_mib
    ecc_corrected remapped_rows_corrected full_banks slowdown_temperature max_operating_temperature power_limit_watts
    requested_power_limit_watts default_power_limit_watts sm_clock_mhz utilization performance_state pcie_width
    pcie_max_width pcie_generation pcie_max_generation pcie_replays fabric_health fabric_cluster fabric_clique"""
ALSO_ASKED_BY_0_2 = "numa_node nvlink_errors"
UNKNOWN_ERROR = 999
IDLE_MIB = 128
MOST_MESSAGES = 2000  # of a longer kernel log, the first and the last 1,000 messages were kept
HAVE_DEFAULTS = {each.__name__: each for each in (banner, Root.names, module_path, module_on_disk, unindexed_module)}


def upgraded_facts(facts: Entries, version: str, scope: str) -> Entries:
    """Return the facts of a capture of revision 0, which this version of gpuvalidate made in this scope."""
    facts = {_without_defaults(key): entry for key, entry in facts.items()}
    _gather_module_rules(facts)
    _filter_kernel_log(facts)
    _name_go_panics(facts)
    _name_faulty_files(facts)
    for _, _, entry in _named(facts, "load_result"):
        _upgrade_load_result(entry.get("value"))
    for name, survey in _surveys(facts):
        _note_what_was_asked(survey, version, is_printed=name == "printed_survey")
    if not any(_named(facts, "idle_use")):
        _note_devices_in_use(facts, scope)
    return facts


def note_unanswered(options: dict[str, Any], report: Report) -> None:
    """A report did not say whether --require-workload got an answer, so a replay must ask it again."""
    if options.get("require-workload"):
        report.add_to_inventory(Inventory(unanswered=[*report.seen.unanswered, "require-workload"]))


def _without_defaults(key: str) -> str:
    """A label had its arguments as the caller wrote them, with or without those that are defaults."""
    name, root, arguments = split_label(key)
    if name in HAVE_DEFAULTS:
        return label(HAVE_DEFAULTS[name], root, *arguments)
    return key


def _gather_module_rules(facts: Entries) -> None:
    """The fact `blacklisting` had the strongest rule against one module, for each module that mattered."""
    for root, arguments, entry in list(_named(facts, "blacklisting")):
        gathered = facts.setdefault(label(module_rules, root), {"value": []})
        match entry, arguments, gathered:
            case {"unreadable": _}, _, _:
                facts[label(module_rules, root)] = entry
            case {"value": dict(rule)}, [module, *_], {"value": list(rules)}:
                rules.append(rule | {"module": module})


def _filter_kernel_log(facts: Entries) -> None:
    """Any line that named the driver was kept, with the names of programs and the kernel's command line."""
    for _, _, entry in _named(facts, "kernel_messages"):
        with contextlib.suppress(KeyError, msgspec.ValidationError):
            messages = msgspec.convert(entry["value"], list[Message])
            if len(messages) == MOST_MESSAGES:
                half = MOST_MESSAGES // 2
                messages.insert(half, Message(messages[half].seconds, CUT))
            entry["value"] = msgspec.to_builtins(needed(messages))


def _name_go_panics(facts: Entries) -> None:
    """Only the error's text told that a program ended as Go does after a panic."""
    for _, _, entry in _named(facts, "banner"):
        if entry.get("kind") == "ProgramFailed" and str(entry.get("unreadable")).endswith("exit status 2"):
            entry["kind"] = "GoPanic"


def _name_faulty_files(facts: Entries) -> None:
    """Only the text of an engine's complaint told which of its files was meant."""
    for name in ("docker_engine", "containerd_engine", "crio_engine", "podman_engine"):
        for _, _, entry in _named(facts, name):
            engine: Any = entry.get("value")
            match engine:
                case {"rejected": str(why)} if why:
                    engine.setdefault("faulty_file", why.partition(":")[0])
                case {"disabled": str(why)} if why:
                    engine.setdefault("faulty_file", why.rpartition(": ")[0])


def _upgrade_load_result(result: Any) -> None:
    """At first, a load test did not ask NVML again afterwards. And only a failure's text named a signal."""
    if isinstance(result, dict) and "survey" not in result:
        result["survey_asked"] = False
    signals = {f"killed by {each.name}": each.value for each in signal.Signals}
    pending = [result]
    while pending:
        value = pending.pop()
        if isinstance(value, list):
            pending += value
        elif isinstance(value, dict):
            if number := signals.get(str(value.get("detail"))):
                value["signal"] = number
            pending += value.values()


def _note_what_was_asked(survey: dict[str, Any], version: str, is_printed: bool) -> None:
    """A survey did not say what it asked. One from nvidia-smi's output listed what each GPU lacked."""
    asked = FIRST_ASKED.split()
    if is_printed or "start_seconds" in survey:
        asked += ALSO_ASKED_SINCE_TIMING.split()
    if not is_printed:
        if "start_seconds" in survey and version.startswith("0.2."):
            asked += ALSO_ASKED_BY_0_2.split()
        survey["asked"] = asked
    for gpu in _objects(survey.get("gpus")):
        if "GetMigMode" in str(gpu.get("unanswered")):  # at first, only the query's name told which field it was
            gpu.setdefault("declined", {"mig": {"call": "nvmlDeviceGetMigMode", "code": UNKNOWN_ERROR}})
        lacking = gpu.pop("unrecorded", None)
        if not isinstance(lacking, list):
            lacking = []
        gpu["asked"] = [field for field in dict.fromkeys([*asked, *gpu]) if field not in lacking]


def _note_devices_in_use(facts: Entries, scope: str) -> None:
    """Another rule told which devices were busy, and the capture holds results only for the others."""
    node = Root("/", Facts(facts))
    try:
        is_linux, sees_all = platform(node) == "linux", scope == "node" and sees_every_process(node)
    except Unreadable:
        return
    gpus = [gpu for _, survey in _surveys(facts) for gpu in _objects(survey.get("gpus"))]
    for instance in (each for gpu in gpus for each in _objects(gpu.get("instances"))):
        used = instance.get("used_mib")
        holds_memory = isinstance(used, int) and used > IDLE_MIB
        may_hide_a_process = instance.get("processes") is None or not sees_all
        instance["in_use"] = is_linux and holds_memory and may_hide_a_process


def _surveys(facts: Entries) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each of NVML's surveys, with the name of the fact that holds it."""
    for key, entry in facts.items():
        match split_label(key)[0], entry:
            case "nvml_survey" | "later_nvml_survey" | "printed_survey" as name, {"value": dict(survey)}:
                yield name, survey
            case "load_result" as name, {"value": {"survey": dict(survey)}}:
                yield name, survey


def _named(facts: Entries, wanted: str) -> Iterator[tuple[str, list[Any], dict[str, Any]]]:
    """Yield the root, the arguments and the entry of each fact of this name."""
    for key, entry in facts.items():
        name, root, arguments = split_label(key)
        if name == wanted and isinstance(entry, dict):
            yield root, arguments, entry


def _objects(value: Any) -> list[dict[str, Any]]:
    """Return the objects in a list. In a damaged file it may be anything."""
    if not isinstance(value, list):
        return []
    return [each for each in value if isinstance(each, dict)]
