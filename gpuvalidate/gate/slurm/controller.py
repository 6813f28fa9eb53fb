"""What we ask of slurmctld, through scontrol."""

import re
import subprocess
from typing import NamedTuple

from gpuvalidate.text import shortened

SECONDS = 15  # longer than Slurm's own MessageTimeout, so that its error comes first
# With these flags an IDLE node still has work, or is about to go away.
UNSETTLED = ("COMPLETING", "REBOOT", "POWERING_DOWN", "POWER_DOWN")
# What Slurm itself adds to a reason: who set it and when, and how far `scontrol reboot` has come.
ADDED_BY_SLURM = re.compile(r"( : reboot (issued|complete|timed out))*( \[\S+@\S+\])?$")


class SlurmError(Exception):
    """scontrol failed, or its answer makes no sense. The message says which."""


class NodeState(NamedTuple):
    words: list[str]  # the base state, then its flags: IDLE, DRAIN
    reason: str
    offers_gpus: bool  # in its Gres

    @property
    def is_drained(self) -> bool:
        return "DRAIN" in self.words

    @property
    def is_idle(self) -> bool:
        return self.words[0] == "IDLE" and not any(word.startswith(UNSETTLED) for word in self.words)


def node_state(name: str) -> NodeState:
    """Return the node's state, and the reason that it was taken out of service."""
    text = _scontrol("show", "node", name)
    if not (state := re.search(r"^\s*State=([A-Z]\S*)", text, re.MULTILINE)):
        raise SlurmError(f"scontrol show node {name} gives no State")
    words = re.findall(r"[A-Z_]+", state[1])
    reason = ""
    if found := re.search(r"^\s*Reason=(.*)", text, re.MULTILINE):
        reason = ADDED_BY_SLURM.sub("", found[1]).strip()
    return NodeState(words, reason, offers_gpus=bool(re.search(r"^\s*Gres=(\S*,)?gpu\b", text, re.MULTILINE)))


def drain(name: str, reason: str) -> None:
    _scontrol("update", f"NodeName={name}", "State=DRAIN", f"Reason={reason}")


def undrain(name: str) -> None:
    """Take back the drain and nothing else. RESUME would also cancel a reboot, and bring back a node that is down."""
    _scontrol("update", f"NodeName={name}", "State=UNDRAIN")


def shares_its_gpus(job: str) -> bool:
    """Whether the job asked for shards or MPS. Slurm gives every other job its GPUs alone."""
    text = _scontrol("show", "job", job)
    return bool(re.search(r"(?:^|\s)TresPer\w+=\S*\b(?:shard|mps)\b", text))


def _scontrol(*arguments: str) -> str:
    """Run scontrol, and return its output. Raises SlurmError."""
    command = ["scontrol", *arguments]
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=SECONDS)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise SlurmError(f"cannot run scontrol: {error}") from None
    if done.returncode:
        raise SlurmError(f"{' '.join(command[:3])} failed: {shortened((done.stderr or done.stdout).strip())}")
    return done.stdout
