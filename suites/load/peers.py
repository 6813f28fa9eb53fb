"""Copies between GPUs are right and fast."""

import itertools

from gpuvalidate import GPU, SOME_GPU, Caution, Code, Examined, Fault, Findings, NotApplicable, check
from gpuvalidate.advice.return_codes import EVERYTHING, REPORT_IT, RIGHT_DATA
from gpuvalidate.load.results import PeerCopies, PeerCopy

from .outcome import LoadTest, require_finished
from .speeds import FEWEST_IN_A_MESH, FEWEST_PEERS, SLOW, SLOWER_COPIES, Speed, best_of, judge_speeds, rounded

CORRUPT = Code(
    "load.peer-copy-corrupt", "Data arrived changed after a copy from one GPU to another.", action="inspect-hardware"
)
CHECK_THE_LINKS = (
    "See how the GPUs are connected, and whether every link is up: nvidia-smi topo -m; nvidia-smi nvlink -s"
)
MOST_PAIRS_SHOWN = 8


@check(needs=EVERYTHING, breaks=GPU, workload=True)
def peer_copies(load_with_peer_copies: LoadTest) -> Findings:
    """Every two GPUs that can reach each other copy both ways, and every byte arrives.

    Each copy is of 128 MiB. GPUs in MIG mode take no part.
    """
    load = load_with_peer_copies
    load.require_applicable("peer_copies")
    parts = [each.peer_copies for each in load.result.rounds if each.peer_copies]
    if not parts:
        load.explain_absence()
    copies = [copy for part in parts for copy in part.copies]
    yield from _judge_data(load, copies)
    yield from _judge_speed(load, [part for part in parts if part.is_whole])
    yield from _judge_mesh(load, parts[0])
    for part in parts:
        require_finished(part, None)
    if not copies:
        raise NotApplicable("no two GPUs can reach each other's memory")


def _judge_data(load: LoadTest, copies: list[PeerCopy]) -> Findings:
    for name in dict.fromkeys(copy.source for copy in copies):
        yield Examined(load.device(name).gpu.subject)
    if corrupt := [copy for copy in copies if copy.mismatch]:
        yield _corrupt(load, corrupt)


def _corrupt(load: LoadTest, copies: list[PeerCopy]) -> Fault:
    where, subject = _whose(load, copies)
    fix = f"Drain the node. {CHECK_THE_LINKS}. {REPORT_IT}"
    if not any(copy.nvlink for copy in copies):
        fix = f"Drain the node. Over PCIe, an IOMMU that translates or ACS can cause this: turn them off. {REPORT_IT}"
    return Fault(
        f"Copies between {where} corrupt data",
        evidence=[f"{_way(load, copy)}: {copy.mismatch}" for copy in copies[:MOST_PAIRS_SHOWN]],
        fix=fix,
        code=CORRUPT,
        subject=subject,
        needs=RIGHT_DATA,
        breaks=GPU | RIGHT_DATA,
    )


def _judge_speed(load: LoadTest, parts: list[PeerCopies]) -> Findings:
    """Each GPU's fastest way out is its measurement. If none is slow, one pair's NVLinks may still be."""
    speeds = [speed for part in parts for speed in _fastest_of_each(load, part.copies)]
    judged = list(judge_speeds(speeds, fix=CHECK_THE_LINKS, tolerance=SLOWER_COPIES))
    yield from judged
    if any(isinstance(each, Caution) for each in judged):
        return
    if slow := next(filter(None, (_slow_nvlinks(part.copies) for part in parts)), None):
        where, subject = _whose(load, list(slow))
        evidence = [
            f"{_way(load, copy)}: {rounded(copy.bandwidth):g} GB/s; like pairs have {rounded(usual):g}"
            for copy, usual in slow.items()
        ]
        yield Caution(
            f"Copies between {where} are slow",
            evidence=evidence[:MOST_PAIRS_SHOWN],
            fix=CHECK_THE_LINKS,
            code=SLOW,
            subject=subject,
        )


def _judge_mesh(load: LoadTest, part: PeerCopies) -> Findings:
    """Warn of each GPU that has no NVLink peer, where the others are of its model and have NVLink to each other."""
    all_took_part = load.nvml is not None and len(load.devices) == len(load.gpus) == len(load.nvml.gpus)
    if not (part.is_whole and all_took_part) or len({gpu.name for gpu in load.gpus}) > 1:
        return
    ways = {(copy.source, copy.destination) for copy in part.copies if copy.nvlink}
    linked = {source for source, _ in ways}
    apart = [device.gpu for device in load.devices if device.instance.uuid not in linked and not device.gpu.mig]
    is_mesh = len(linked) >= FEWEST_IN_A_MESH and ways.issuperset(itertools.permutations(linked, 2))
    if not is_mesh:
        return
    for gpu in apart:
        yield Caution(
            f"{gpu.label} reaches no other GPU over NVLink, so its copies are slow",
            evidence=[f"{len(linked)} other GPUs all reach each other over NVLink"],
            fix=CHECK_THE_LINKS,
            code=SLOW,
            subject=gpu.subject,
        )


def _fastest_of_each(load: LoadTest, copies: list[PeerCopy]) -> list[Speed]:
    fastest = {copy.source: copy for copy in sorted(copies, key=lambda copy: copy.bandwidth)}
    return [
        Speed(load.device(name), "peer-copy", copy.bandwidth, "GB/s", setup=(copy.nvlink, copy.rank))
        for name, copy in fastest.items()
    ]


def _slow_nvlinks(copies: list[PeerCopy]) -> dict[PeerCopy, float]:
    """Each slow copy, with what like pairs reach. Over PCIe, pairs differ too much by design."""
    over_nvlink = [copy for copy in copies if copy.nvlink]
    slow = {}
    for copy in over_nvlink:
        others = [other.bandwidth for other in over_nvlink if other is not copy and other.rank == copy.rank]
        if len(others) >= FEWEST_PEERS and copy.bandwidth < (1 - SLOWER_COPIES) * best_of(others, SLOWER_COPIES):
            slow[copy] = max(others)
    return slow


def _whose(load: LoadTest, copies: list[PeerCopy]) -> tuple[str, str]:
    """The GPUs of these copies in words, and the subject: one GPU if it alone takes part in all of them."""
    in_all = set.intersection(*({copy.source, copy.destination} for copy in copies))
    gpus = [device.gpu for device in load.devices if device.instance.uuid in in_all]
    if len(gpus) == 1:
        return f"{gpus[0].label} and its peers", gpus[0].subject
    return " and ".join(gpu.label for gpu in gpus) or "several GPUs", SOME_GPU


def _way(load: LoadTest, copy: PeerCopy) -> str:
    return f"GPU {load.device(copy.source).gpu.index} to GPU {load.device(copy.destination).gpu.index}"
