"""What we ask of slurmctld, through scontrol."""

import re
import subprocess
from typing import NamedTuple

from gpuvalidate.gate.slurm import program
from gpuvalidate.gate.slurm.program import SlurmError
from gpuvalidate.text import shortened

PREFIX = "gpuvalidate: "  # of each reason that we set
SECONDS = 15  # longer than Slurm's own MessageTimeout, so that its error comes first
# With these flags a node still has work, or is about to go away.
UNSETTLED = ("COMPLETING", "REBOOT", "POWERING_DOWN", "POWER_DOWN")
# What Slurm itself adds to a reason: who set it and when, and how far a reboot has come.
ADDED_BY_SLURM = re.compile(r"( : (reboot (issued|complete|timed out)|Not responding))*( \[\S+@\S+\])?$")


class NodeState(NamedTuple):
    words: list[str]  # the base state, then its flags: IDLE, DRAIN
    reason: str
    offers_gpus: bool  # in its Gres

    @property
    def is_closed(self) -> bool:
        """Whether it takes no new job."""
        return not {"DRAIN", "DOWN", "FAIL"}.isdisjoint(self.words)

    @property
    def is_closed_by_us(self) -> bool:
        return self.is_closed and self.reason.startswith(PREFIX)

    @property
    def is_idle(self) -> bool:
        return self._rests_in("IDLE")

    @property
    def is_down(self) -> bool:
        """Whether Slurm has given up on it. A node that it is still rebooting does not count."""
        return self._rests_in("DOWN")

    def _rests_in(self, base: str) -> bool:
        return self.words[0] == base and not any(word.startswith(UNSETTLED) for word in self.words)


class Controller:
    """Each method raises SlurmError."""

    def __init__(self) -> None:
        self._machine = program.this_machine()

    def node_state(self, name: str) -> NodeState:
        """Return the node's state, and the reason that it was taken out of service."""
        return _node_state(name, self._scontrol("show", "node", name))

    def node_states(self) -> dict[str, NodeState]:
        """Return the state of every node, by name."""
        _, *pieces = re.split(r"^NodeName=(\S+)", self._scontrol("show", "node"), flags=re.MULTILINE)
        return {name: _node_state(name, text) for name, text in zip(pieces[::2], pieces[1::2], strict=True)}

    def drain(self, name: str, reason: str) -> None:
        self._scontrol("update", f"NodeName={name}", "State=DRAIN", f"Reason={reason}")

    def undrain(self, name: str) -> None:
        """Take back the drain and nothing else."""
        self._scontrol("update", f"NodeName={name}", "State=UNDRAIN")

    def resume(self, name: str) -> None:
        """Take back the drain, cancel a reboot, and bring back a node that is down."""
        self._scontrol("update", f"NodeName={name}", "State=RESUME")

    def reboot(self, name: str) -> None:
        """Have the node rebooted once it is idle. With ASAP or nextstate, Slurm could undrain it untested."""
        self._scontrol("reboot", name)

    def shares_its_gpus(self, job: str) -> bool:
        """Whether the job asked for shards or MPS. Slurm gives every other job its GPUs alone."""
        text = self._scontrol("show", "job", job)
        return bool(re.search(r"(?:^|\s)TresPer\w+=\S*\b(?:shard|mps)\b", text))

    def requeue(self, job: str) -> None:
        """Put a batch job back in the queue."""
        text = self._scontrol("show", "job", job)
        # One task of an array has the array's own id, and that id alone would requeue all of its tasks.
        if task := re.search(rf"^JobId={re.escape(job)} ArrayJobId=(\d+) ArrayTaskId=(\S+)", text, re.MULTILINE):
            job = f"{task[1]}_{task[2]}"
        self._scontrol("requeue", job)

    def _scontrol(self, *arguments: str) -> str:
        """Run scontrol, and return its output."""
        try:
            done = subprocess.run(
                [program.find_scontrol(self._machine), *arguments],
                env=program.environment(self._machine),
                capture_output=True,
                text=True,
                errors="replace",
                timeout=SECONDS,
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise SlurmError(f"cannot run scontrol: {error}") from None
        if done.returncode:
            said = shortened((done.stderr or done.stdout).strip())
            raise SlurmError(f"scontrol {' '.join(arguments[:2])} failed: {said}")
        return done.stdout


def _node_state(name: str, text: str) -> NodeState:
    if not (state := re.search(r"^ *State=([A-Z]\S*)", text, re.MULTILINE)):
        raise SlurmError(f"scontrol show node {name} gives no State")
    words = re.findall(r"[A-Z_]+", state[1])
    reason = ""
    if found := re.search(r"^ *Reason=(.*)", text, re.MULTILINE):
        reason = ADDED_BY_SLURM.sub("", found[1]).strip()
    return NodeState(words, reason, offers_gpus=bool(re.search(r"^ *Gres=(\S*,)?gpu\b", text, re.MULTILINE)))
