"""Findings about the permissions of the driver's device files."""

import shlex

from gpuvalidate import Caution, Code, Fault, Root
from gpuvalidate.node.access.root import Entry
from gpuvalidate.node.kernel.device_rules import OPEN_TO_ALL, device_mode_options, restricting_udev_rules
from gpuvalidate.node.kernel.devices import may_use
from gpuvalidate.node.kernel.loaded import PARAMETERS_FILE
from gpuvalidate.text import in_brief

PERMISSIONS = Code(
    "driver.device-permissions",
    "The device files' permissions keep programs out, and NVML says 'Insufficient Permissions'. It only warns where a"
    " group is let in.",
    action="reconfigure",
    rule="It fails if only root may open a file or, in container scope, if our own user may not. The finding"
    " names each udev rule and modprobe.d line that would set the permissions again.",
)
MOST_SHOWN = 4


def permissions_finding(
    node: Root, root: Root, files: dict[str, Entry], parameters: dict[str, int], place: str
) -> Fault | None:
    """Return a fault if only the root user can open the device files, or a warning if only one user or group can.

    The files are in `root`, and `place` says where that is, in words. `node` and the nvidia module's `parameters` show
    the udev rule or module option that set the mode.
    """
    closed = {path: entry for path, entry in _opened_by_work(files).items() if entry.mode & OPEN_TO_ALL != OPEN_TO_ALL}
    if not closed:
        return None
    # Giving the files to a group or a user is a policy. No work can run while root alone has them.
    root_only = [path for path, entry in closed.items() if not _lets_someone_in(entry)]
    paths = sorted(root_only or closed, key=lambda path: path != "/dev/nvidiactl")
    rules, fix = _rules_and_fix(node, parameters, shlex.join(["chmod", "666", *map(root.show, paths)]))
    evidence = [*_listing(root, files, paths), *rules]
    subject = f"The permissions of {in_brief(paths)}{place}"
    if root_only:
        return Fault(f"{subject} let only root use the GPU", evidence=evidence, fix=fix, code=PERMISSIONS)
    return Caution(
        f"{subject} let only their owner and group use the GPU",
        evidence=evidence,
        fix=f"Run GPU work in group {closed[paths[0]].gid}. Or: {fix}",
        code=PERMISSIONS,
    )


def denied_to_us(root: Root, files: dict[str, Entry]) -> Fault | None:
    """A fault for the files of our own container that our user may not open."""
    denied = [path for path in _opened_by_work(files) if not may_use(root, path)]
    if not denied:
        return None
    return Fault(
        f"This container's user has no permission to open {in_brief(denied)}",
        evidence=_listing(root, files, denied),
        fix=f"Add the user to the files' group (--group-add {files[denied[0]].gid}, or supplementalGroups), or on the"
        f" node: {shlex.join(['chmod', '666', *denied])}. Then recreate the container",
        code=PERMISSIONS,
        action="recreate-container",
    )


def _rules_and_fix(node: Root, parameters: dict[str, int], chmod: str) -> tuple[list[str], str]:
    """Evidence of what would undo the chmod command, and a fix that changes that too."""
    evidence = restricting_udev_rules(node)
    steps = []
    if evidence:
        steps.append(f"Set mode 0666 in {_files(evidence)} (a copy in /etc/udev/rules.d overrides a package's rule)")
    mode = parameters.get("DeviceFileMode", 0o666)
    if mode & OPEN_TO_ALL != OPEN_TO_ALL:
        options = device_mode_options(node)
        evidence = [f"{PARAMETERS_FILE}: DeviceFileMode {mode} ({mode:04o}), set by NVreg_DeviceFileMode", *evidence]
        evidence += options
        where = _files(options) or "/etc/modprobe.d"
        steps.append(f"Set NVreg_DeviceFileMode=0666 in {where}, then drain the node and reboot it")
    if not steps:
        return evidence, chmod
    return evidence, f"{'. '.join(steps)}. For now: {chmod}"


def _files(lines: list[str]) -> str:
    """The files of these "FILE:LINE: text" lines, quoted."""
    return " and ".join(dict.fromkeys(shlex.quote(line.rsplit(":", 2)[0]) for line in lines))


def _opened_by_work(files: dict[str, Entry]) -> dict[str, Entry]:
    """The real devices, without nvidia-uvm-tools, which only profilers open."""
    return {path: entry for path, entry in files.items() if entry.device and not path.endswith("-tools")}


def _lets_someone_in(entry: Entry) -> bool:
    """Whether a user or group other than root may read and write the file."""
    group_may = entry.gid != 0 and entry.mode & 0o060 == 0o060
    owner_may = entry.uid != 0 and entry.mode & 0o600 == 0o600
    return group_may or owner_may


def _listing(root: Root, files: dict[str, Entry], paths: list[str]) -> list[str]:
    """Return the mode, owner and group of the first few files, as evidence."""
    return [
        f"{root.show(path)}: mode {files[path].mode:04o}, owner {files[path].uid}, group {files[path].gid}"
        for path in paths[:MOST_SHOWN]
    ]
