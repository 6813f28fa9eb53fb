"""The NVML queries about the processes on a GPU or a MIG instance."""

import ctypes
from collections.abc import Callable
from typing import Any

import pynvml

from gpuvalidate.node.probes.nvml import GpuProcess, program_name
from gpuvalidate.node.probes.nvml_caller import NvmlCaller, failure_of

MOST_LISTED = 256
MOST_NAMED = 16
ENTRY_SIZES = (16, 24, 32)  # each entry starts with the process id
UNWRITTEN = b"\xa5"


def process_fields(nvml: NvmlCaller, handle: Any) -> dict[str, Any]:
    """Return fields of `Instance`."""
    computing, compute_pids = _processes(nvml, handle, "processes", "nvmlDeviceGetComputeRunningProcesses")
    drawing, graphics_pids = _processes(nvml, handle, "graphics_processes", "nvmlDeviceGetGraphicsRunningProcesses")
    pids = list(dict.fromkeys(compute_pids + graphics_pids))[:MOST_NAMED]
    running = [GpuProcess(pid, _name(nvml, pid), graphics=pid not in compute_pids) for pid in pids]
    return {"processes": computing, "graphics_processes": drawing, "running": running}


def _processes(nvml: NvmlCaller, handle: Any, field: str, query: str) -> tuple[int | None, list[int]]:
    """Return how many processes there are, and their ids."""
    for call in (f"{query}_v3", f"{query}_v2", query):
        if list_processes := nvml.symbol(call):
            count = ctypes.c_uint(0)
            code = list_processes(handle, ctypes.byref(count), None)
            if code in (pynvml.NVML_SUCCESS, pynvml.NVML_ERROR_INSUFFICIENT_SIZE):
                return count.value, _pids(list_processes, handle, count.value)
            nvml.note(field, failure_of(call, code))
            break
    return None, []


def _pids(list_processes: Callable[..., int], handle: Any, expected: int) -> list[int]:
    """Return the ids of the `expected` processes, or none if their number changed meanwhile.

    An entry's size changed within the 535 branch, under one symbol. So it is told from how much NVML writes.
    """
    if not 0 < expected <= MOST_LISTED:
        return []
    entries = ctypes.create_string_buffer(UNWRITTEN * expected * 2 * max(ENTRY_SIZES))
    count = ctypes.c_uint(expected)
    if list_processes(handle, ctypes.byref(count), entries) or not 0 < count.value <= expected:
        return []  # a process came or went meanwhile
    size = round(len(entries.raw[:-1].rstrip(UNWRITTEN)) / count.value)
    offsets = [0]
    if size in ENTRY_SIZES:
        offsets = [position * size for position in range(count.value)]
    return [ctypes.c_uint.from_buffer(entries, offset).value for offset in offsets]


def _name(nvml: NvmlCaller, pid: int) -> str:
    """Return the process's name, or "" if it has ended or is in another PID namespace. That is no failed query."""
    command = ctypes.create_string_buffer(1024)
    get_name = nvml.symbol("nvmlSystemGetProcessName")
    if not get_name or get_name(pid, command, len(command)):
        return ""
    return program_name(command.value.decode(errors="replace"))
