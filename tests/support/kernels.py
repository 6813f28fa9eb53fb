"""Compile the load test's kernels with NVRTC. `python -m tests.support.kernels` writes the PTX that is shipped."""

import ctypes
import re
from ctypes import byref, c_char_p, c_size_t, c_void_p
from pathlib import Path

from tests.support import load_parts

KERNELS = Path(__file__).parents[2] / "gpuvalidate/load/kernels"
GLOBAL_LOCALE = c_void_p(-1)
# Each kernel's oldest GPU, and the PTX version that it needs. Driver 410 knows 6.3.
TARGETS = {"memory": (35, "6.0"), "fp32": (35, "6.0"), "tensor": (70, "6.3")}


def compiled(name):
    """The PTX for one source file, as it is shipped."""
    architecture, version = TARGETS[name]
    text = _nvrtc(name, f"--gpu-architecture=compute_{architecture}")
    # The compiler writes its own version, which older drivers refuse. ptxas proves that the lower one is enough.
    body = re.split(r"(?m)^\.version .*\n", text)[1]
    notice = f"// Compiled from {name}.cu by python -m tests.support.kernels. Do not edit."
    return f"{notice}\n.version {version}\n{body.strip()}\n"


def _nvrtc(name, option):
    ctypes.CDLL(load_parts.nvrtc() / "libnvrtc-builtins.so.11.8")
    nvrtc = ctypes.CDLL(load_parts.nvrtc() / "libnvrtc.so.11.2")
    program = c_void_p()
    source = (KERNELS / f"{name}.cu").read_bytes()
    assert not nvrtc.nvrtcCreateProgram(byref(program), source, f"{name}.cu".encode(), 0, None, None)
    options = (b"--std=c++17", f"--include-path={KERNELS}".encode(), option.encode())
    failed = nvrtc.nvrtcCompileProgram(program, len(options), (c_char_p * len(options))(*options))
    ctypes.CDLL(None).uselocale(GLOBAL_LOCALE)  # NVRTC leaves this thread in the C locale, which reads files as ASCII
    assert not failed, _text(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
    return _text(program, nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX)


def _text(program, get_size, get):
    size = c_size_t()
    get_size(program, byref(size))
    buffer = ctypes.create_string_buffer(size.value)
    get(program, buffer)
    return buffer.value.decode()


if __name__ == "__main__":
    for kernel in TARGETS:
        (KERNELS / f"{kernel}.ptx").write_text(compiled(kernel))
