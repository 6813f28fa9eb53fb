"""A handle on the test machine. See README.md."""

import base64
import json
import os
import select
import shlex
import subprocess
from pathlib import Path

from gpuvalidate.node.access.child import die_with_parent
from tests.support.command import Outcome

VM_DIR = Path(os.environ.get("VM_DIR", "/var/tmp/gpuvalidate-vm"))
KERNEL_ARGUMENTS = "root=/dev/vda rw console=ttyS0 quiet intel_iommu=on"  # vfio-pci needs an IOMMU
FOR_SPEED = "mitigations=off init_on_alloc=0 iommu=pt cryptomgr.notests"
CARD = "bochs-display,romfile="
DEVICES = ("intel-iommu,intremap=off", "virtio-serial", "virtserialport,chardev=agent", CARD, CARD)
LONGEST_COMMAND = 300  # seconds; a boot counts as one
REPORT = "/tmp/report.json"


class Machine:
    """A boot from a fresh disk. `product` is the disk that holds gpuvalidate, and `console` gets the boot's output."""

    def __init__(self, product, console):
        self.console = console
        options = {
            "-machine": "q35",
            "-cpu": "qemu64",
            "-smp": "1",  # emulating two takes nearly twice the CPU time
            "-m": "2G",
            "-display": "none",
            "-serial": f"file:{console}",
            "-kernel": VM_DIR / "kernel",
            "-initrd": VM_DIR / "initrd",
            "-append": f"{KERNEL_ARGUMENTS} {FOR_SPEED}",
            "-chardev": "stdio,id=agent,signal=off",
        }
        command = ["qemu-system-x86_64", "-nodefaults", "-snapshot"]
        for option in options.items():
            command += option
        for device in DEVICES:
            command += ["-device", device]
        for disk in (VM_DIR / "disk.img", product):
            command += ["-drive", f"file={disk},format=raw,if=virtio"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self._qemu = subprocess.Popen(command, preexec_fn=die_with_parent, **pipes)
        self._reply("the boot")

    def stop(self):
        self._qemu.kill()
        self._qemu.communicate()

    def reboot(self):
        """Boot again, with what was changed on the disk. The kernel and the initramfs stay those of the build."""
        self._send("sync; systemctl reboot --force --force")
        self._reply("the reboot")

    def attempt(self, request):
        """Run a bash script as root, up to its first command that fails. A list is a run of gpuvalidate."""
        self._send(request)
        status, text, log = self._reply(request)
        return Outcome(status, None, text, log)

    def run(self, script):
        """Run a script that must succeed, and return its output."""
        outcome = self.attempt(script)
        assert outcome.status == 0, f"{script}\n{outcome}"
        return outcome.text

    def validate(self, *arguments, through=""):
        """Run gpuvalidate, and read its JSON report. `through` starts the installed command, as `env` does."""
        request = ["--json", REPORT, *map(str, arguments)]
        if through:
            request = f"cd /; {through} gpuvalidate {shlex.join(request)}"
        outcome = self.attempt(request)
        report = self.attempt(f"cat {REPORT}; rm {REPORT}").text
        assert report, str(outcome)
        return outcome._replace(report=json.loads(report))

    def read_json(self, path):
        return json.loads(self.run(f"cat {shlex.quote(path)}"))

    def write(self, path, text):
        self.run(f"printf %s {shlex.quote(text)} > {shlex.quote(path)}")

    def download(self, path, folder):
        """Copy a file out of the machine, and return its new path."""
        copy = folder / Path(path).name
        copy.write_bytes(base64.b64decode(self.run(f"base64 {shlex.quote(path)}")))
        return copy

    def _send(self, request):
        print(json.dumps(request), file=self._qemu.stdin, flush=True)

    def _reply(self, to_what):
        line = ""
        if select.select([self._qemu.stdout], [], [], LONGEST_COMMAND)[0]:
            line = self._qemu.stdout.readline()
        assert line, f"no answer to {to_what}\n{self.console.read_text(errors='replace')[-3000:]}"
        return json.loads(line)
