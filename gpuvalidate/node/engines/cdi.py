"""NVIDIA's CDI specs, read as the engines' shared CDI library reads them."""

import posixpath
import re
from collections.abc import Iterator, Sequence
from typing import Any

from msgspec import Struct

from gpuvalidate.node.access.facts import Malformed, Unreadable, fact
from gpuvalidate.node.access.formats import parse_json, parse_yaml
from gpuvalidate.node.access.resolver import LONGEST_PATH
from gpuvalidate.node.access.root import Root
from gpuvalidate.node.engines.engine import setting, table

GPU_KIND, MANAGEMENT_KIND = "nvidia.com/gpu", "management.nvidia.com/gpu"
PLUGIN_KIND = "k8s.device-plugin.nvidia.com/gpu"
# Each kind that lasts, and the pod that writes it. Those that a DRA driver writes for one claim come and go.
KINDS = {
    GPU_KIND: "",
    MANAGEMENT_KIND: "nvidia-container-toolkit-daemonset",
    PLUGIN_KIND: "nvidia-device-plugin-daemonset",
}


class DeviceNode(Struct, frozen=True):
    path: str  # on the host
    numbers: tuple[int, int] | None  # where the spec pins them
    complete: bool  # the engine need not look at the host's file


class Spec(Struct, frozen=True):
    path: str
    kind: str = ""
    devices: dict[str, list[str]] = {}  # name -> the device files that only it gives
    nodes: list[DeviceNode] = []
    mounts: list[str] = []
    hooks: list[str] = []
    error: str = ""
    unreadable: str = ""  # why we cannot read it, or its directory


def find_specs(node: Root, folders: Sequence[str]) -> list[Spec]:
    """NVIDIA's specs in these directories, in rising priority. What cannot be read gives a Spec that says so."""
    specs: list[Spec] = []
    listed = set()
    for folder in folders:
        try:
            entry = node.stat(folder)
            if entry and entry.path not in listed:
                listed.add(entry.path)
                specs += _specs_in(node, folder.rstrip("/"))
        except Unreadable as error:
            specs.append(Spec(folder, unreadable=str(error)))
    return specs


def _specs_in(node: Root, folder: str) -> Iterator[Spec]:
    for path in node.glob(f"{folder}/*"):
        try:
            if path.endswith((".json", ".yaml")) and (spec := cdi_spec(node, path)):
                yield spec
        except Unreadable as error:
            yield Spec(path, unreadable=str(error))


@fact
def cdi_spec(root: Root, path: str) -> Spec | None:
    """The spec in this file. None for another vendor's, and for what is no file."""
    entry = root.stat(path)
    if not entry or entry.kind != "file":
        return None
    text = root.text(path) or ""
    if "nvidia" not in (posixpath.basename(path) + text).lower():
        return None
    try:
        content = _parse(text, path)
        kind = setting(content, "kind", "")
        if kind and "nvidia.com/" not in kind:
            return None
        return _spec(content, path)
    except Malformed as error:
        return Spec(path, error=str(error))


def _spec(content: Any, path: str) -> Spec:
    """Return the Spec for a file's parsed content. Raises Malformed."""
    devices = _devices(content, path)
    edits = [table(content, "containerEdits"), *devices.values()]
    spec = Spec(
        path,
        kind=setting(content, "kind", ""),
        devices={name: [_text(node, "path") for node in _items(own, "deviceNodes")] for name, own in devices.items()},
        nodes=list(dict.fromkeys(_device_node(node) for edit in edits for node in _items(edit, "deviceNodes"))),
        mounts=_paths(edits, "mounts", "hostPath"),
        hooks=_paths(edits, "hooks", "path"),
    )
    if any(len(named) > LONGEST_PATH for named in [*spec.mounts, *spec.hooks, *(node.path for node in spec.nodes)]):
        raise Malformed(f"{path}: it names a path of more than {LONGEST_PATH} characters, which cannot exist")
    return spec


def _devices(content: Any, path: str) -> dict[str, dict[str, Any]]:
    """Each device's own edits, by its name. Raises Malformed for a spec that the engines would pass over."""
    devices = _items(content, "devices")
    required = {"cdiVersion": setting(content, "cdiVersion", ""), "kind": setting(content, "kind", "")}
    missing = [key for key, value in (required | {"devices": devices}).items() if not value]
    if missing:
        raise Malformed(f"{path}: missing or empty: {', '.join(missing)}")
    named = {_text(device, "name"): table(device, "containerEdits") for device in devices}
    if len(named) < len(devices) or not all(re.fullmatch(r"[\w.:-]+", name, re.ASCII) for name in named):
        raise Malformed(f"{path}: a device name is missing, is used twice, or has a forbidden character")
    return named


def _parse(text: str, path: str) -> Any:
    """Parse it as YAML, as the library does for both formats. JSON is tried first only because it is quicker."""
    try:
        return parse_json(text, path)
    except Malformed:
        return parse_yaml(text, path, as_text=True)


def _items(parent: Any, key: str) -> list[Any]:
    """Return the list under this key, or an empty one."""
    return setting(parent, key, [])


def _text(parent: Any, key: str) -> str:
    """The value as text, whether it was written as a string or as a number."""
    number = setting(parent, key, -1)
    if number >= 0:
        return str(number)
    return setting(parent, key, "")


def _paths(edits: list[dict[str, Any]], key: str, field: str) -> list[str]:
    """Return the distinct absolute paths in one field of each edit's `mounts` or `hooks`."""
    paths = (_text(item, field) for edit in edits for item in _items(edit, key))
    return list(dict.fromkeys(path for path in paths if path.startswith("/")))


def _device_node(node: Any) -> DeviceNode:
    """Return one entry of `deviceNodes`."""
    path = _text(node, "hostPath") or _text(node, "path")
    major = _number(node, "major")
    if not major:
        return DeviceNode(path, numbers=None, complete=False)
    return DeviceNode(path, numbers=(major, _number(node, "minor")), complete=bool(_text(node, "type")))


def _number(parent: Any, key: str) -> int:
    """Return the value as a whole number, or 0 if it is none."""
    text = _text(parent, key)
    if re.fullmatch("[0-9]{1,9}", text):
        return int(text)
    return 0
