"""What this site's jobs need beside a working GPU."""

import shlex

import pytest

from gpuvalidate import MODULE, Examined, Fault, Findings, Note, Root, Settings, Unreadable, Validator, check, fact

MOUNTS = "/proc/1/mounts"
PERSISTENCE_SOCKET = "/run/nvidia-persistenced/socket"

validator = Validator(scope="node", watches=[MOUNTS, PERSISTENCE_SOCKET])


@fact
def file_systems(root: Root) -> dict[str, str]:
    """The type at each mount point. A capture records only this result, not the mounts' options."""
    if (text := root.text(MOUNTS)) is None:
        raise Unreadable(f"{MOUNTS} is missing")
    return {fields[1]: fields[2] for fields in map(str.split, text.splitlines()) if len(fields) > 2}


@pytest.fixture
def scratch(settings: Settings) -> str:
    return str(settings.site.get("scratch", "/scratch"))


@pytest.mark.storage
@check()
def scratch_mounted(node: Root, scratch: str) -> Findings:
    """Jobs have their scratch file system."""
    yield Examined(scratch)
    if kind := file_systems(node).get(scratch):
        yield Note(f"{scratch} is {kind}", inventory={"scratch": kind})
    else:
        yield Fault(
            f"{scratch} is not mounted",
            evidence=[f"{MOUNTS} has no line for {scratch}"],
            fix=f"mount {shlex.quote(scratch)}",
            heals=True,
            action="reconfigure",
        )


@check(needs=MODULE)
def persistence_daemon(node: Root) -> Findings:
    """nvidia-persistenced has started. It cannot without the kernel module, which is then the cause."""
    yield Examined(PERSISTENCE_SOCKET)
    if not node.stat(PERSISTENCE_SOCKET):
        yield Fault(
            "nvidia-persistenced is not running",
            evidence=[f"{PERSISTENCE_SOCKET} is missing"],
            fix="systemctl enable --now nvidia-persistenced",
            heals=True,
            action="restart-service",
        )
