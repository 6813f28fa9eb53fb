"""The hooks of one node, with a stand-in for scontrol that keeps a file for each node."""

import json
import os

from tests.support.command import run_main

SCONTROL = """#!/bin/sh
cd "$(dirname "$0")"
echo "$*" >>calls.log
if [ -e "$1-fails" ]; then echo "Unable to contact slurm controller" >&2; exit 1; fi
name=${2#NodeName=}
put() { printf '   State=%s\\n%b' "$1" "$2" >"new-$name"; mv "new-$name" "nodes/$name"; }
case $1:$2:$3 in
show:job:*) cat job ;;
show:node:) for file in nodes/*; do
    echo "NodeName=${file#nodes/} Arch=x86_64"
    case $file in nodes/gpu-*) echo '   Gres=gpu:2' ;; *) echo '   Gres=(null)' ;; esac
    cat "$file"
done ;;
show:node:*) cat "nodes/$3" ;;
update:*:State=DRAIN) put "$(grep -o 'DOWN' "nodes/$name" || echo IDLE)+DRAIN" "   $4 [root@2026-01-01T00:00:00]\\n" ;;
update:*:State=UNDRAIN) put "$(grep -o 'DOWN' "nodes/$name" || echo IDLE)" "" ;;
update:*:State=RESUME) put IDLE "" ;;
esac
"""
VARIABLES = {
    "SLURMD_NODENAME": "gpu-7",
    "SLURM_JOB_ID": "42",
    "SLURM_JOB_GPUS": "0",
    "SLURM_SCRIPT_CONTEXT": "prolog_slurmd",
}


class Hooks:
    only = "driver.nvml,health.ecc,cuda.kernel"

    def __init__(self, node, directory, monkeypatch):
        self.node, self.directory = node, directory
        self.shown, self.state = directory / "nodes/gpu-7", directory / "state"
        self.config = directory / "config.yaml"
        self.shown.parent.mkdir()
        self.show("IDLE")
        (directory / "job").write_text("JobId=42 JobName=train\n")
        (directory / "calls.log").touch()
        (directory / "scontrol").write_text(SCONTROL)
        (directory / "scontrol").chmod(0o755)
        monkeypatch.setenv("PATH", f"{directory}:{os.defpath}")
        for name, value in VARIABLES.items():
            monkeypatch.setenv(name, value)

    def run(self, hook, *more):
        options = [f"--host-root={self.node.root}", f"--state-dir={self.state}", f"--only={self.only}"]
        if self.config.exists():
            options.append(f"--config={self.config}")
        return run_main("slurm", hook, *options, *more)

    def configure(self, config):
        self.config.write_text(json.dumps(config))

    def show(self, state, reason="", name="gpu-7"):
        """Set what Slurm says of a node."""
        text = f"   State={state} ThreadsPerCore=1\n"
        if reason:
            text += f"   Reason={reason} [root@2026-01-01T00:00:00]\n"
        (self.directory / "nodes" / name).write_text(text)

    def calls(self, command):
        return [line for line in (self.directory / "calls.log").read_text().splitlines() if line.startswith(command)]

    @property
    def is_drained(self):
        return "DRAIN" in self.shown.read_text()

    @property
    def reason(self):
        return self.shown.read_text().partition("Reason=")[2].rpartition(" [")[0]

    @property
    def reports(self):
        return [json.loads(path.read_text()) for path in sorted(self.state.glob("slurm/reports/*"))]
