"""A real Slurm with three nodes, in namespaces of its own: it has only loopback, and changes no file of this machine.

The scripts in examples/slurm run unchanged. Each slurmd has its own /etc/gpuvalidate and /var/lib/gpuvalidate.
That of gpu-1 is installed in /opt/slurm, and has no scontrol on the scripts' PATH.
"""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

from tests.e2e.kube import PROJECT, wait_for
from tests.support.command import COMMAND

EXAMPLES = PROJECT / "examples/slurm"
NODES = ("gpu-1", "gpu-2", "cpu-1")
GPUS = 4
DEVICE_CGROUPS = Path("/sys/fs/cgroup/devices")
PROGRAMS = ("slurmctld", "slurmd", "sbatch", "munged", "unshare", "nsenter", "ip")
UNSHARE = ("unshare", "--mount", "--net", "--uts", "--ipc", "--cgroup", "--pid", "--mount-proc", "--kill-child")
ENVIRONMENT = {"PATH": "/opt/gpuvalidate/bin:/usr/sbin:/usr/bin:/sbin:/bin"}

CONFIG = """
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthInfo=cred_expire=10
StateSaveLocation={home}/controller
SlurmdSpoolDir={home}/%n/spool
SlurmdPidFile=/run/slurmd-%n.pid
SlurmctldLogFile={home}/slurmctld.log
SlurmdLogFile={home}/%n/slurmd.log
SlurmdParameters=config_overrides
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/cgroup
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
GresTypes=gpu,shard
NodeName=gpu-1 NodeHostname=localhost NodeAddr=127.0.0.1 Port=17001 CPUs=4 Gres=gpu:4,shard:8 Weight=1
NodeName=gpu-2 NodeHostname=localhost NodeAddr=127.0.0.1 Port=17002 CPUs=4 Gres=gpu:4,shard:8 Weight=2
NodeName=cpu-1 NodeHostname=localhost NodeAddr=127.0.0.1 Port=17003 CPUs=4
PartitionName=all Nodes=ALL Default=YES
RebootProgram=/etc/slurm/reboot.sh
"""
GRES = """
NodeName=gpu-1 Name=gpu File=/dev/nvidia[0-3]
NodeName=gpu-2 Name=gpu File=/dev/nvidia[2-3]
NodeName=gpu-2 Name=gpu File=/dev/nvidia[0-1]
NodeName=gpu-[1-2] Name=shard Count=8
"""
# So that a test decides when the health check runs: slurmd calls this every two seconds, and it acts on a ticket.
ON_A_TICKET = """#!/bin/sh
PATH=/usr/bin:/bin
cd {home}/$SLURMD_NODENAME
mv ticket running 2>/dev/null || exit 0
/etc/slurm/health-check.sh
mv running done
"""
REBOOT = """#!/bin/sh
echo >>/var/lib/gpuvalidate/reboots
"""


def missing():
    """Why no Slurm can start here, or None."""
    if os.geteuid() != 0:
        return "needs root"
    if lacking := [name for name in PROGRAMS if not shutil.which(name, path=ENVIRONMENT["PATH"])]:
        return f"needs {', '.join(lacking)}: apt-get install slurmd slurmctld slurm-client munge iproute2"
    if not DEVICE_CGROUPS.is_dir():
        return "needs cgroup v1"
    return None


def documented_settings():
    """The slurm.conf lines that the scripts ask for in their comments."""
    text = "".join(script.read_text() for script in sorted(EXAMPLES.glob("*.sh")))
    return dict(re.findall(r"^#   (\w+)=(\S+)$", text, re.MULTILINE))


class Slurm:
    def __init__(self, home):
        self.home = home
        own = re.search(r":devices:/(.*)", Path("/proc/self/cgroup").read_text())[1]
        self._cgroup = DEVICE_CGROUPS / own / f"gpuvalidate-test-{os.getpid()}"

    def __enter__(self):
        self._write_files()
        self._cgroup.mkdir()
        command = ["sh", "-c", 'echo $$ >"$0/cgroup.procs" && exec "$@"', self._cgroup, *UNSHARE]
        with open(self.home / "start.log", "w") as log:
            script = [Path(__file__).with_name("start.sh"), self.home]
            self._process = subprocess.Popen([*command, *script], env=ENVIRONMENT, stdout=log, stderr=log)
        try:
            wait_for((self.home / "started").exists, self.logs, timeout=60)
            for name in NODES:
                self._start_slurmd(name)
            all_idle = ["idle"] * len(NODES)
            wait_for(lambda: self.run("sinfo", "-Nho", "%T", check=False).split() == all_idle, self.logs)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self._process.kill()  # and with the namespace's first process, all others
        self._process.wait()
        groups = [Path(directory) for directory, _, _ in os.walk(self._cgroup, topdown=False)]
        wait_for(lambda: not any((group / "tasks").read_text() for group in groups), "Slurm's processes remain")
        for group in groups:
            group.rmdir()

    def _write_files(self):
        etc = shutil.copytree(EXAMPLES, self.home / "slurm")
        settings = documented_settings()
        assert settings["HealthCheckProgram"] == "/etc/slurm/health-check.sh"
        settings |= {"HealthCheckProgram": "/etc/slurm/on-a-ticket.sh", "HealthCheckInterval": "2"}
        settings["SchedulerParameters"] += ",sched_interval=1,batch_sched_delay=0"
        lines = "".join(f"{key}={value}\n" for key, value in settings.items())
        (etc / "slurm.conf").write_text(CONFIG.format(home=self.home) + lines)
        (etc / "gres.conf").write_text(GRES)
        (etc / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\nConstrainDevices=yes\n")
        _write_script(etc / "on-a-ticket.sh", ON_A_TICKET.format(home=self.home))
        _write_script(etc / "reboot.sh", REBOOT)
        (self.home / "bin").mkdir()
        (self.home / "bin/gpuvalidate").symlink_to(COMMAND)
        _write_script(self.home / "bin/logger", f"#!/bin/sh\ncat >>{self.home}/syslog\n")
        (self.home / "syslog").touch()
        for name in NODES:
            for directory in ("spool", "etc", "state"):
                (self.home / name / directory).mkdir(parents=True)

    def _start_slurmd(self, name, *options):
        mounts = 'mount --bind "$0/etc" /etc/gpuvalidate; mount --bind "$0/state" /var/lib/gpuvalidate'
        slurmd = "slurmd"
        if name == "gpu-1":
            mounts += "; mount --bind /dev/null /usr/bin/scontrol"
            slurmd = "/opt/slurm/sbin/slurmd"
        self.run("unshare", "--mount", "sh", "-ec", f'{mounts}; {slurmd} "$@"', self.home / name, "-N", name, *options)

    def reboots(self, name):
        """How often the node's slurmd has run RebootProgram."""
        path = self.home / name / "state/reboots"
        path.touch()
        return len(path.read_text())

    def restart_after_reboot(self, name):
        """Replace the node's slurmd, which ends the old one, with one that says that the node has just booted."""
        self._start_slurmd(name, "-b")
        wait_for(lambda: "State=IDLE" in self.run("scontrol", "show", "node", name), self.logs)

    def run(self, *command, check=True):
        """Run a program beside slurmctld, and return its stdout."""
        pid = self._process.pid
        first = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()[0]
        inside = ["nsenter", f"--target={first}", "--all", f"--wdns={self.home}", *map(str, command)]
        done = subprocess.run(inside, env=ENVIRONMENT, capture_output=True, text=True, timeout=120)
        assert not (check and done.returncode), f"{done}\n{self.logs()}"
        return done.stdout

    def configure(self, name, node, **config):
        """Make this simulated node the Slurm node's hardware."""
        (self.home / name / "etc/config.yaml").write_text(json.dumps({"host-root": str(node.root), **config}))

    def reset(self, name):
        """End all jobs, and put the node back in service with no history."""
        self.run("scancel", "--user=root")
        self.wait_until_no_job_is_left()
        self.run("scontrol", "update", f"NodeName={name}", "State=RESUME", check=False)
        for entry in (self.home / name / "state").iterdir():
            subprocess.run(["rm", "-r", entry], check=True)
        (self.home / "syslog").write_text("")

    def submit(self, script, *options):
        """Start a batch job, and return its id."""
        return self.run("sbatch", "--parsable", "--output=%j.out", *options, f"--wrap={script}").strip()

    def job(self, job):
        """The fields of `scontrol show job`."""
        return dict(re.findall(r"(\w+)=(\S*)", self.run("scontrol", "show", "job", job)))

    def wait_for_job(self, job, state):
        """Wait for a state. A job is COMPLETED only after its epilog."""
        wait_for(lambda: self.job(job)["JobState"] == state, self.logs)
        return self.job(job)

    def wait_until_no_job_is_left(self):
        wait_for(lambda: not self.run("squeue", "-h"), self.logs)

    def reason(self, name="gpu-1"):
        """What `sinfo -R` says of the node; empty while it is in service."""
        return self.run("sinfo", "-hR", f"--nodes={name}", "-o", "%E").strip()

    def health_check(self, name="gpu-1"):
        """Let slurmd run one health check, and return the node's reason after it."""
        done = self.home / name / "done"
        done.unlink(missing_ok=True)
        (self.home / name / "ticket").touch()
        wait_for(done.exists, self.logs)
        return self.reason(name)

    def syslog(self):
        return (self.home / "syslog").read_text()

    def reports(self, name="gpu-1"):
        return [json.loads(path.read_text()) for path in sorted(self.home.glob(f"{name}/state/slurm/reports/*"))]

    def logs(self):
        paths = [*self.home.glob("*.log"), *self.home.glob("*/slurmd.log"), self.home / "syslog"]
        return "\n".join(f"{path}:\n{path.read_text()[-2000:]}" for path in paths)


def _write_script(path, text):
    path.write_text(text)
    path.chmod(0o755)
