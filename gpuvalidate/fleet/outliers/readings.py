"""Sort what the nodes' reports show into series, each of which holds only values that can be compared."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from gpuvalidate.inventory import ListedAdapter, ListedGpu
from gpuvalidate.report.model import Report
from gpuvalidate.report.wording import amount, is_number
from gpuvalidate.text import counted

GPU_COUNT = "gpu-count"
MODEL = "model"
DRIVER = "driver"
VBIOS = "vbios"
POWER_LIMIT = "power-limit"
NVLINKS = "nvlinks"
ACTIVE_PORTS = "active-ports"
PORT_RATE = "port-rate"
FIRMWARE = "firmware"
MTU = "mtu"
PARTITION_KEYS = "partition-keys"
NODE = "node"
UNKNOWN_MODEL = "unknown model"


class Topic(NamedTuple):
    """What a series is of."""

    name: str
    unit: str
    peers: str  # what the nodes or GPUs have in common, such as `NVIDIA H100, 8 GPUs, 700 W`


class NodeValue(NamedTuple):
    node: str
    subject: str
    value: Any  # a number or, in the inventory, also text


Series = dict[Topic, list[NodeValue]]


def measured(nodes: Iterable[Report]) -> Series:
    """The measurements, by GPU model, MIG mode, GPU count and power limit."""
    series: Series = defaultdict(list)
    for report in nodes:
        gpus = report.seen.gpus or []
        of_gpu = {gpu.subject: _peers_under_load(gpu, len(gpus)) for gpu in gpus}
        of_node = " + ".join(sorted(set(of_gpu.values()))) or _kind(ListedGpu())
        for each in report.measurements:
            if is_number(each.value):
                topic = Topic(each.name, each.unit, of_gpu.get(each.subject, of_node))
                series[topic].append(NodeValue(report.node, each.subject, each.value))
    return series


def measurement_counts(nodes: Iterable[Report]) -> dict[str, dict[str, Counter[str]]]:
    """For each group of like nodes, how many measurements of each name each node has."""
    groups: dict[str, dict[str, Counter[str]]] = defaultdict(dict)
    for report in nodes:
        if gpus := report.seen.gpus:
            group = " + ".join(sorted(map(_kind, gpus)))
            groups[group][report.node] = Counter(each.name for each in report.measurements)
    return groups


def listed(nodes: Iterable[Report]) -> Series:
    """The inventories, by GPU model and MIG mode. What a report does not show is left out."""
    series: Series = defaultdict(list)
    for report in nodes:
        for topic, subject, value in _inventory_of(report):
            if is_number(value) or (isinstance(value, str) and value):
                series[topic].append(NodeValue(report.node, subject, value))
    return series


def _kind(gpu: ListedGpu) -> str:
    model = gpu.name or UNKNOWN_MODEL
    if gpu.mig == "enabled":
        return f"{model} in MIG mode"
    return model


def _peers_under_load(gpu: ListedGpu, count: int) -> str:
    parts = [_kind(gpu), counted(count, "GPU")]
    if gpu.power_limit_watts and is_number(gpu.power_limit_watts):
        parts.append(amount(gpu.power_limit_watts, "W"))
    return ", ".join(parts)


def _inventory_of(report: Report) -> Iterator[tuple[Topic, str, Any]]:
    """Each value of a node's inventory, after its topic and subject. A node's kind is that of most of its GPUs."""
    seen = report.seen
    gpus = [gpu for gpu in seen.gpus or () if gpu.name]
    if not gpus:
        return
    kinds = [_kind(gpu) for gpu in gpus]
    node_kind, _ = Counter(kinds).most_common(1)[0]
    count = report.gpu_count
    if count and report.scope == "node":  # a container has only the GPUs that it was given
        yield Topic(GPU_COUNT, "", node_kind), NODE, count
    for gpu, kind in zip(gpus, kinds, strict=True):
        subject = gpu.subject
        yield Topic(MODEL, "", node_kind), subject, gpu.name
        yield Topic(VBIOS, "", kind), subject, gpu.vbios
        yield Topic(POWER_LIMIT, "W", kind), subject, gpu.power_limit_watts
        yield Topic(NVLINKS, "", f"{kind}, {counted(len(gpus), 'GPU')}"), subject, gpu.nvlinks_up
    if seen.adapters is not None and report.scope == "node":
        yield from _network_of(seen.adapters, node_kind, len(gpus))


def _network_of(adapters: list[ListedAdapter], node_kind: str, gpus: int) -> Iterator[tuple[Topic, str, Any]]:
    """The number of active ports and, among adapters of one board, the firmware and what each active port shows."""
    active = 0
    for adapter in adapters:
        peers = f"{node_kind}, board {adapter.board or 'unknown'}"
        yield Topic(FIRMWARE, "", peers), adapter.subject, adapter.firmware
        for port in adapter.ports:
            if port.state != "ACTIVE":
                continue
            active += 1
            topic = Topic(PORT_RATE, "Gb/s", f"{peers}, {port.link_layer or 'unknown link layer'}")
            yield topic, adapter.subject_of(port), port.rate
            # A node's storage and compute ports differ in these, so a port is held to those in the same slot.
            in_this_slot = f"{topic.peers}, {adapter.subject_of(port)}"
            yield Topic(MTU, "", in_this_slot), adapter.subject_of(port), port.mtu
            yield Topic(PARTITION_KEYS, "", in_this_slot), adapter.subject_of(port), " ".join(port.partition_keys or ())
    yield Topic(ACTIVE_PORTS, "", f"{node_kind}, {counted(gpus, 'GPU')}"), NODE, active
