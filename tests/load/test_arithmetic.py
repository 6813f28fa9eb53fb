"""The shipped arithmetic kernels, run by the interpreter, catch every stuck bit of an operand."""

import ctypes
import itertools
import random
from types import SimpleNamespace

import pytest

from gpuvalidate.load import problems
from gpuvalidate.load.arithmetic import Multiplier
from gpuvalidate.load.context import Context
from gpuvalidate.load.memory import Memory
from gpuvalidate.load.patterns import Patterns
from gpuvalidate.load.tallies import Tally, outvoted_by_sm
from gpuvalidate.node.probes.cuda_calls import Caller

SMS, BAD_SM = 3, 3
STUCK = "STANDIN_STUCK_OPERAND"


def nothing():
    pass


@pytest.fixture
def open_gpu(node):
    """Loads the stand-in for libcuda into this process, and gives its GPU's context, patterns and swept memory."""
    libraries = []

    def open_it(**behaviour):
        node.healthy(gpus=1).cuda(sms=SMS, **behaviour)
        libraries.append(ctypes.CDLL(node / f"{node.libs}/libcuda.so.1"))
        cuda = Caller(SimpleNamespace(loaded=libraries[-1], calling=lambda *_: None))
        cuda("cuInit", 0)
        patterns = Patterns(Context(cuda, 0))
        memory = Memory(patterns, 1 << 18, sharing=1, integrated=False)
        memory.sweep(until=0)
        return patterns.context, patterns, memory

    yield open_it
    for library in libraries:  # or a later test's probe would find it by its name
        ctypes.CDLL(None).dlclose(ctypes.c_void_p(library._handle))


@pytest.mark.parametrize(("unit", "bits"), [(problems.FP32, 32), (problems.TENSOR, 16)], ids=["fp32", "fp16"])
def test_every_stuck_bit_of_either_factor_is_caught_and_its_sm_named(open_gpu, monkeypatch, unit, bits):
    monkeypatch.setattr(problems, "random", random.Random(1))
    monkeypatch.setenv(STUCK, "none")
    context, _, memory = open_gpu(stuck_operand_sm=BAD_SM)
    multiplier = Multiplier(context, unit, SMS)
    assert not multiplier.run(memory, 0, nothing, nothing).is_wrong

    unseen_by_the_cpu = 0
    for factor, bit, value in itertools.product((0, 1), range(bits), (0, 1)):
        monkeypatch.setenv(STUCK, f"{factor} {bit} {value}")
        result = multiplier.run(memory, 0, nothing, nothing)
        assert list(result.outvoted_by_sm) == [BAD_SM], (factor, bit, value)
        unseen_by_the_cpu += not result.wrong_by_sm
    assert unseen_by_the_cpu


@pytest.mark.parametrize("unit", [problems.FP32, problems.TENSOR], ids=["fp32", "fp16"])
def test_each_kernel_reads_the_memory_and_gets_new_numbers_for_each_launch(open_gpu, monkeypatch, unit):
    context, _, memory = open_gpu(wrong_while_computing=1)
    multiplier, uploads, upload = Multiplier(context, unit, SMS), [], context.upload
    monkeypatch.setattr(context, "upload", lambda address, data: (uploads.append(data), upload(address, data)))
    assert not memory.result().mismatch
    assert not multiplier.run(memory, 0, nothing, nothing).is_wrong
    inputs = [data for data in uploads if any(data)]
    assert len(set(inputs)) == len(inputs) > 2
    assert memory.result().mismatch


def test_a_flaw_that_all_sms_share_is_caught_by_the_cpus_answer(open_gpu, monkeypatch):
    monkeypatch.setenv(STUCK, "0 22 0")
    context, _, memory = open_gpu(working_sms=1, stuck_operand_sm=0)
    result = Multiplier(context, problems.FP32, SMS).run(memory, 0, nothing, nothing)
    assert (list(result.wrong_by_sm), result.outvoted_by_sm) == ([0], {})


@pytest.mark.parametrize(
    ("digests", "wrong", "named"),
    [("aaa", "", []), ("aba", "", [1]), ("ab", "", [0, 1]), ("ab", "1", [1]), ("abb", "12", [1, 2])],
)
def test_the_sms_vote(digests, wrong, named):
    blocks = [[Tally(sm, 1, int(str(sm) in wrong), ord(digest))] * 4 for sm, digest in enumerate(digests)]
    assert list(outvoted_by_sm([tally for block in blocks for tally in block])) == named


@pytest.mark.parametrize("ranks", [2, 3, 8, 16, 72])
def test_the_floats_of_an_all_reduce_add_up_exactly_in_any_order(open_gpu, ranks):
    context, patterns, _ = open_gpu()
    buffer = patterns.buffer(1)
    floats, terms = ctypes.c_float * (buffer.size // 4), []
    for rank in range(ranks):
        patterns.fill_terms(buffer, 12345, rank, ranks)
        terms.append(floats())
        context.download(buffer.address, terms[-1])
    assert len({bytes(each) for each in terms}) == ranks
    assert max(sum(map(abs, column)) for column in zip(*terms, strict=True)) <= 2**24 * 2**-20

    context.upload(buffer.address, bytes(floats(*map(sum, zip(*terms, strict=True)))))
    patterns.verify_sum(buffer, 12345, ranks)
    assert not patterns.mismatch()
