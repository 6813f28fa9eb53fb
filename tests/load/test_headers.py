"""Our ctypes signatures and numbers agree with NVIDIA's cuda.h and nccl.h, with gcc as the judge."""

import ast
import ctypes
import re
import subprocess
from ctypes import c_char_p, c_float, c_int, c_size_t, c_ubyte, c_uint, c_uint64, c_ushort, c_void_p
from pathlib import Path

import pytest

from gpuvalidate.advice import return_codes
from gpuvalidate.load import context, copies, nccl
from gpuvalidate.node.probes import cuda, cuda_calls
from gpuvalidate.suites.load import failures
from tests.support import load_parts

# Each number that our source names, by its name in the header.
NUMBERS = {
    "CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR": cuda_calls.CAPABILITY_MAJOR,
    "CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR": cuda_calls.CAPABILITY_MINOR,
    "CU_DEVICE_ATTRIBUTE_COMPUTE_PREEMPTION_SUPPORTED": cuda_calls.COMPUTE_PREEMPTION,
    "CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT": context.SM_COUNT,
    "CU_DEVICE_ATTRIBUTE_INTEGRATED": context.INTEGRATED,
    "CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE": context.MEMORY_CLOCK_KHZ,
    "CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH": context.MEMORY_BUS_BITS,
    "CU_DEVICE_P2P_ATTRIBUTE_PERFORMANCE_RANK": copies.PERFORMANCE_RANK,
    "CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED": copies.NATIVE_ATOMICS,
    "CU_EVENT_BLOCKING_SYNC": context.EVENT_BLOCKING_SYNC,
    "CUDA_ERROR_OUT_OF_MEMORY": cuda.OUT_OF_MEMORY,
    "CUDA_ERROR_DEVICE_UNAVAILABLE": cuda.DEVICE_UNAVAILABLE,
    "CUDA_ERROR_NO_DEVICE": cuda.NO_DEVICE,
    "CUDA_ERROR_INVALID_DEVICE": cuda.INVALID_DEVICE,
    "CUDA_ERROR_SYSTEM_NOT_READY": cuda.SYSTEM_NOT_READY,
    "CUDA_ERROR_NOT_READY": nccl.CUDA_NOT_READY,
    "CUDA_ERROR_PEER_ACCESS_UNSUPPORTED": failures.NO_PEER_ACCESS,
    "CUDA_ERROR_OPERATING_SYSTEM": failures.OPERATING_SYSTEM,
    "CUDA_ERROR_LAUNCH_TIMEOUT": failures.LAUNCH_TIMEOUT,
    "CUDA_ERROR_TOO_MANY_PEERS": failures.TOO_MANY_PEERS,
    "CUDA_ERROR_NOT_PERMITTED": failures.NOT_PERMITTED,
    "CUDA_ERROR_NOT_SUPPORTED": failures.NOT_SUPPORTED,
    "CUDA_ERROR_INVALID_VALUE": failures.INVALID_VALUE,
    "CUDA_ERROR_INVALID_IMAGE": failures.INVALID_IMAGE,
    "CUDA_ERROR_NO_BINARY_FOR_GPU": failures.NO_BINARY_FOR_GPU,
    "CUDA_ERROR_INVALID_PTX": failures.INVALID_PTX,
    "CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES": failures.LAUNCH_OUT_OF_RESOURCES,
    "ncclFloat32": nccl.FLOAT32,
    "ncclSum": nccl.SUM,
    "ncclUnhandledCudaError": failures.NCCL_CUDA_ERROR,
}
# The errors, without CUDA_ERROR_, that return_codes lists by number. They are in its order.
ADVISED = """
    OUT_OF_MEMORY NOT_INITIALIZED STUB_LIBRARY DEVICE_UNAVAILABLE NO_DEVICE INVALID_DEVICE DEVICE_NOT_LICENSED
    ECC_UNCORRECTABLE JIT_COMPILER_NOT_FOUND UNSUPPORTED_PTX_VERSION JIT_COMPILATION_DISABLED OPERATING_SYSTEM
    SYSTEM_NOT_READY SYSTEM_DRIVER_MISMATCH COMPAT_NOT_SUPPORTED_ON_DEVICE MPS_CONNECTION_FAILED MPS_RPC_FAILURE
    MPS_SERVER_NOT_READY MPS_MAX_CLIENTS_REACHED MPS_MAX_CONNECTIONS_REACHED MPS_CLIENT_TERMINATED UNKNOWN
"""
WHEN_REFUSED = "NO_DEVICE OPERATING_SYSTEM NOT_PERMITTED UNKNOWN"
# NCCL takes a device's address as a pointer, and CUDA gives it to us as a number. By function and position.
DEVICE_ADDRESSES = {("ncclAllReduce", 0), ("ncclAllReduce", 1)}
RETURN_TEXT = {"ncclGetErrorString", "ncclGetLastError"}  # we read what any other call returns as an int
NO_PARAMETERS = ("void", "/* ??? */")  # gcc lists f() as the second

PRELUDE = """
/* nccl.h uses nothing of these two headers, which would need one more wheel. */
#define __CUDA_FP16_H__
#define __CUDA_BF16_H__
#include <cuda.h>
#include <nccl.h>
enum unrelated { UNRELATED };
#define SAME __builtin_types_compatible_p
#define IS_POINTER(T) (__builtin_classify_type(*(T *)0) == __builtin_classify_type((void *)0))
/* An enum is compatible with unsigned, but unlike unsigned with no other enum. */
#define IS_ENUM(T) (SAME(T, unsigned) && !SAME(T, enum unrelated))
"""
# When a ctypes type may stand for the C type T. c_size_t and c_uint64 are one class.
FITS = {
    c_void_p: "IS_POINTER(T)",
    c_char_p: "SAME(T, const char *) || SAME(T, const void *)",
    c_int: "SAME(T, int) || IS_ENUM(T)",
    c_uint: "SAME(T, unsigned)",
    c_ubyte: "SAME(T, unsigned char)",
    c_ushort: "SAME(T, unsigned short)",
    c_uint64: "SAME(T, unsigned long) || SAME(T, unsigned long long)",
    c_float: "SAME(T, float)",
}


class Headers:
    """Each method returns the claims that gcc refutes."""

    def __init__(self, work):
        self._gcc = ["gcc", "-fsyntax-only", "-xc", "-", *(f"-I{path}" for path in load_parts.headers())]
        listing = work / "prototypes"
        subprocess.run([*self._gcc, "-aux-info", listing], input=PRELUDE, text=True, check=True)
        # These are the library's own names. So cuMemAlloc, which a #define turns into cuMemAlloc_v2, is not there.
        prototypes = re.findall(r"extern (.*?)\b((?:cu|nccl)\w+) \((.*)\);", listing.read_text())
        self._parameters = {name: [] if text in NO_PARAMETERS else text.split(", ") for _, name, text in prototypes}
        self._returned = {name: returned for returned, name, _ in prototypes}

    def wrong_signatures(self, signatures):
        claims = []
        for call, kinds in signatures.items():
            declared = self._parameters.get(call)
            if declared is None or len(declared) != len(kinds):
                claims.append((f"{call} takes {len(kinds)}", "0"))
                continue
            claims.append((f"{call} returns", fits(c_char_p if call in RETURN_TEXT else c_int, self._returned[call])))
            for position, (kind, c_type) in enumerate(zip(kinds, declared, strict=True)):
                if kind is c_uint64 and (call, position) in DEVICE_ADDRESSES:
                    kind = c_void_p
                claims.append((f"{call} argument {position}", fits(kind, c_type)))
        return self._refuted(claims)

    def wrong_results(self, results):
        """`results` pairs a call with the type that we let its first argument point to."""
        claims = [(f"{call} result", fits(kind, f"*({self._parameters[call][0]})0")) for call, kind in results]
        return self._refuted(claims)

    def wrong_numbers(self, numbers):
        return self._refuted([(f"{name} is {value}", f"{name} == {value}") for name, value in numbers.items()])

    def _refuted(self, claims):
        """Each claim is its words and a condition in C."""
        assert claims
        lines = [f'_Static_assert({condition}, "{words}");' for words, condition in claims]
        source = "\n".join([PRELUDE, '#line 1 "claim"', *lines])
        done = subprocess.run([*self._gcc, "-ftrack-macro-expansion=0"], input=source, text=True, capture_output=True)
        failed = sorted({int(line) for line in re.findall(r"^claim:(\d+):", done.stderr, re.MULTILINE)})
        assert bool(failed) == bool(done.returncode), done.stderr
        return [claims[line - 1][0] for line in failed]


def fits(kind, type_or_value):
    """Return the condition in C under which this ctypes type may stand for a C type."""
    c_type = f"__typeof__({type_or_value})"
    if kind in FITS:
        return re.sub(r"\bT\b", c_type, FITS[kind])
    if issubclass(kind, ctypes.Structure):
        return f"sizeof({c_type}) == {ctypes.sizeof(kind)} && __alignof__({c_type}) == {ctypes.alignment(kind)}"
    return fits(kind._type_, f"*({c_type})0")  # it is a POINTER


def results_that_we_get():
    """Yield the call and the ctypes type of each `cuda.get(kind, call, ...)` in our source."""
    for module in (cuda_calls, context):
        for path in Path(module.__file__).parent.glob("*.py"):
            for node in ast.walk(ast.parse(path.read_text())):
                match node:
                    case ast.Call(ast.Attribute(attr="get"), [ast.Name(kind), ast.Constant(call), *_]):
                        if call in cuda_calls.SIGNATURES:
                            yield call, getattr(ctypes, kind)


def struct_of(size):
    return type("Bytes", (ctypes.Structure,), {"_fields_": [("data", ctypes.c_char * size)]})


@pytest.fixture(scope="module")
def headers(tmp_path_factory):
    return Headers(tmp_path_factory.mktemp("headers"))


@pytest.mark.parametrize("module", [cuda_calls, nccl], ids=["cuda", "nccl"])
def test_our_signatures_are_the_headers(headers, module):
    assert headers.wrong_signatures(module.SIGNATURES) == []


def test_each_result_is_read_as_the_type_that_is_written(headers):
    results = list(results_that_we_get())
    assert {("cuEventElapsedTime", c_float), ("cuDeviceGetCount", c_int)} <= set(results)
    assert headers.wrong_results(results) == []


def test_our_numbers_are_the_headers(headers):
    assert headers.wrong_numbers(NUMBERS) == []


@pytest.mark.parametrize(
    ("names", "codes"),
    [(ADVISED, return_codes.CUDA_ADVICE), (WHEN_REFUSED, return_codes.CUDA_WHEN_REFUSED)],
    ids=["advised", "when refused"],
)
def test_the_listed_return_codes_are_the_headers(headers, names, codes):
    numbers = {f"CUDA_ERROR_{name}": code for name, code in zip(names.split(), codes, strict=True)}
    assert headers.wrong_numbers(numbers) == []


def test_each_kind_of_wrong_signature_fails(headers):
    signatures = {
        "cuDeviceGet": [c_void_p],  # one too few
        "cuMemAlloc_v2": [c_void_p, c_uint],  # too narrow
        "cuInit": [c_int],  # signed
        "cuDevicePrimaryCtxRelease_v2": [c_uint],  # unsigned
        "cuMemFree_v2": [c_void_p],  # a pointer for a number
        "cuCtxSetCurrent": [c_uint64],  # a number for a pointer
        "cuMemAlloc": [c_void_p, c_size_t],  # the library's function of this name takes 32 bits
        "ncclGetVersion": [c_int],
        "cuDeviceTotalMem_v2": [ctypes.POINTER(c_int), c_int],  # points to too little
        "ncclCommInitRank": [c_void_p, c_int, struct_of(127), c_int],
    }
    assert [words.split()[0] for words in headers.wrong_signatures(signatures)] == list(signatures)


def test_calls_that_we_do_not_make_yet_can_be_judged(headers):
    signatures = {
        "cuMemsetD8_v2": [c_uint64, c_ubyte, c_size_t],
        "cuDeviceTotalMem_v2": [ctypes.POINTER(c_size_t), c_int],
        "ncclCommInitRank": [c_void_p, c_int, struct_of(128), c_int],
    }
    assert headers.wrong_signatures(signatures) == []


def test_a_wrong_result_type_fails(headers):
    results = [("cuMemAlloc_v2", c_uint), ("cuEventElapsedTime", c_int), ("cuDeviceGet", c_int)]
    assert headers.wrong_results(results) == ["cuMemAlloc_v2 result", "cuEventElapsedTime result"]


def test_a_wrong_number_or_an_unknown_name_fails(headers):
    numbers = {"ncclFloat32": 8, "ncclSum": 0, "CUDA_ERROR_MADE_UP": 1}
    assert headers.wrong_numbers(numbers) == ["ncclFloat32 is 8", "CUDA_ERROR_MADE_UP is 1"]
