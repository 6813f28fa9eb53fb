"""Damage each file that a run reads, one at a time."""

import ctypes
import os
import re
import select

import pytest

from tests.support.damages import DAMAGES, UNREADABLE, inflict, modes_enforced
from tests.support.node import OPERATOR_TOOLKIT

pytestmark = pytest.mark.e2e

ARGUMENTS = ("--probe-timeout", "10s", "--timeout", "60s")
# A pass does not rest on these: they give the report a name or a note, or choose the wording of a fix. Both nodes'
# engines name their runtime by its whole path, so their PATH is not needed.
ONLY_FOR_WORDING = r"/etc/(os-release|hostname)|/proc/sys/kernel/(hostname|osrelease)|/proc/\d+/environ"
# These are judged as the loader or the engine would judge them, and nothing on these nodes needs them.
NOT_NEEDED = r"/lib(m|rt|pthread)\.so\.\d|/nvidia-ctk(\.real)?|/etc/cdi/nvidia\.json"
# Without it every kernel message counts as recent, and these nodes have no errors whose rate could be judged.
UPTIME = "/proc/uptime"
IN_OPEN = 0x20


def package_node(node):
    node.healthy(gpus=1).cdi()


def operator_node(node):
    node.set(gpus=1).under_operator()
    node.without_containerd()
    node.docker(f"{OPERATOR_TOOLKIT}/nvidia-container-runtime")


def files_read(node, validate):
    sound = validate(node, *ARGUMENTS, "--log-level", "debug")
    assert (sound.status, sound.warning_codes) == (0, []), sound.text
    paths = {os.path.realpath(node / path) for path in re.findall(r"debug +read (/\S+)", sound.log)}
    return sorted(path for path in paths if path.startswith(f"{node.root}/") and os.path.isfile(path))


def wrong_with(outcome, damage, path):
    if outcome.status not in (0, 1, 3) or not outcome.report:
        return f"exit status {outcome.status}"
    if re.search("Traceback|itself failed|internal error|no answer in|timeout", outcome.text + outcome.log):
        return "crashed or hung"
    admitted = outcome.warnings or any(check["unchecked"] for check in outcome.report["checks"])
    excused = f"{ONLY_FOR_WORDING}|{UPTIME}" + (f"|{NOT_NEEDED}" if damage != "loop" else "")
    if damage in UNREADABLE and not outcome.status and not admitted and not re.search(f"({excused})$", path):
        return "passed without a word"
    return None


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize("build", [package_node, operator_node])
def test_no_damage_crashes_hangs_escapes_or_passes_silently(node, validate, tmp_path, build, damage):
    build(node)
    paths, aside, libc, wrong = files_read(node, validate), tmp_path / "aside", ctypes.CDLL(None), []
    assert len(paths) > 30
    for path in paths:
        os.rename(path, aside)
        inflict(damage, path, aside)
        opened = libc.inotify_init()
        assert libc.inotify_add_watch(opened, bytes(aside), IN_OPEN) > 0
        with modes_enforced():
            outcome = validate(node, *ARGUMENTS)
        problem = (
            "read outside the root" if select.select([opened], [], [], 0)[0] else wrong_with(outcome, damage, path)
        )
        wrong += [f"{path.removeprefix(str(node.root))}: {problem} {outcome.report['problems'][:1]}"] if problem else []
        os.close(opened)
        if os.path.lexists(path):
            (os.rmdir if damage == "directory" else os.unlink)(path)
        os.rename(aside, path)
    assert not wrong, "\n".join(wrong)
