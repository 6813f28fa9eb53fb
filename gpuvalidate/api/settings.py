"""What a run was asked to do. Each field declares its option: see option.py."""

from typing import Annotated, Any, Literal

from msgspec import Struct

from gpuvalidate.api import values
from gpuvalidate.api.option import Option, report_file
from gpuvalidate.api.values import count, duration, matching, name, one_of, pairs, path, several, text, time_limit

Weight = Literal["ignore", "warn", "fail"]

_directories = several(path, commas=False)


class Settings(Struct, frozen=True, kw_only=True):
    """One field for each option, under the flag's name. Durations are seconds, and our own paths are absolute."""

    only: Annotated[
        tuple[str, ...],
        Option(
            "run only these validators or checks",
            "V,..",
            several(name),
            heading="what to run",
            also=("list",),
            kept=True,
        ),
    ] = ()
    skip: Annotated[
        tuple[str, ...],
        Option("leave out these validators or checks", "V,..", several(name), also=("list",), kept=True),
    ] = ()
    markers: Annotated[
        str,
        Option(
            "select checks by a pytest marker expression; each validator is a marker",
            "EXPR",
            text,
            details="The marker workload is on the checks that take a CUDA context or start a pod.",
            short="-m",
            kept=True,
        ),
    ] = ""
    keywords: Annotated[
        str, Option("select checks by a pytest keyword expression", "EXPR", text, short="-k", kept=True)
    ] = ""
    workers: Annotated[
        int,
        Option(
            "run the checks in N pytest-xdist workers",
            "N",
            count,
            details="This helps only with slow checks of your own. Starting the workers takes longer than all"
            " built-in checks.",
            short="-n",
        ),
    ] = 0
    load_test: Annotated[
        float,
        Option("also put the GPUs under load, for about this long", "DURATION", duration, kept=True, to_nodes=True),
    ] = 0.0
    nccl_library: Annotated[
        str | None,
        Option("the libnccl.so.2 that the load test uses", "FILE", path, kept=True, to_nodes=True, reads_file=True),
    ] = None
    since: Annotated[
        float,
        Option(
            "also show what happened on each node in this time",
            "DURATION",
            duration,
            details="Such as an Xid, a link that went down, an OOM kill or a reboot. Events change no verdict. `merge`"
            " and `cluster` rank the nodes by them. For a file, the time counts back from when it was made.",
            also=("merge",),
            kept=True,
            to_nodes=True,
        ),
    ] = 0.0
    check_dirs: Annotated[
        tuple[str, ...],
        Option("a directory of your own checks, run as a validator", "DIR", _directories, also=("list", "explain")),
    ] = ()

    host_root: Annotated[
        str,
        Option(
            "where the node's / is mounted",
            "DIR",
            path,
            details="Use it in a privileged container. The node's proc, sys and dev must be beneath it. Links are"
            " followed inside it.",
            heading="where to look",
            kept=True,
        ),
    ] = "/"
    mounts: Annotated[
        dict[str, str],
        Option(
            "a path of the node that is mounted apart from the host root",
            "PATH=DIR",
            pairs(values.node_path, path),
            details="For example /dev/char=/host-dev-char.",
            kept=True,
        ),
    ] = {}
    driver_root: Annotated[
        str | None,
        Option(
            "where the driver is installed, as the node sees it",
            "DIR",
            values.node_path,
            details="gpuvalidate tries /, the places that special distributions use, and /run/nvidia/driver. It"
            " takes the driver that matches the loaded module.",
            default="find it",
            kept=True,
        ),
    ] = None
    scope: Annotated[
        Literal["node", "container"],
        Option(
            "what to judge",
            "auto|node|container",
            one_of("auto", "node", "container"),
            details="auto means container inside a container with no --host-root, and otherwise node. Container"
            " scope judges the driver files and devices that the container was given.",
            default="auto",
            kept=True,
        ),
    ] = "node"
    container_root: Annotated[
        tuple[str, ...],
        Option(
            "also judge this root against the node's driver",
            "DIR",
            _directories,
            details="Such as a jail, a nested container or an unpacked image. Nothing in it is run or loaded.",
            kept=True,
        ),
    ] = ()
    library_path: Annotated[
        str | None,
        Option(
            "the LD_LIBRARY_PATH that programs get in a container",
            "VALUE",
            text,
            details="It applies to each --container-root or, without one, to our own container and to --python.",
            also=("merge",),
            kept=True,
        ),
    ] = None
    pid: Annotated[
        tuple[int, ...],
        Option(
            "also judge this running process",
            "PID",
            several(count),
            details="It checks the process's root, its LD_LIBRARY_PATH and LD_PRELOAD, and whether it still holds"
            " libraries that an upgrade has replaced, its Python packages and how it was started. Give the PID as"
            " the node sees it. Nothing in its root is run.",
            kept=True,
        ),
    ] = ()
    python: Annotated[
        str | None,
        Option(
            "judge this Python environment, and have its frameworks compute: an interpreter or a directory",
            "PATH",
            values.program,
            details="It is looked for in each --container-root and --pid, then on the node, then where gpuvalidate"
            " runs. A bare name is looked up on PATH. With --replay or `merge` it is read on this machine, and nothing"
            " is run; inside a container, that is taken for the application's image. A path in an unpacked image is"
            " read with that image's libraries.",
            default="the container's, or the activated one",
            also=("merge",),
            kept=True,
        ),
    ] = None
    replay: Annotated[
        str | None,
        Option(
            "judge a capture, a bug report, a must-gather or pasted text, in place of this machine; - is stdin",
            "FILE",
            values.input_file,
            not_in_a_job=True,
            reads_file=True,
        ),
    ] = None

    expect_gpus: Annotated[
        int | None,
        Option(
            "the node has N physical GPUs, or the container was given N devices",
            "N",
            count,
            details="`merge` holds each report to it: fewer GPUs fail, more warn, and a report that shows no count"
            " is undecided.",
            heading="what must hold",
            also=("merge",),
            kept=True,
        ),
    ] = None
    expect_driver: Annotated[
        str | None,
        Option(
            "the driver has this version, such as 550.90.12, or this branch, such as 550",
            "VERSION",
            matching(r"[0-9]{2,4}(\.[0-9]{1,4}){0,2}", "550 or 550.90.12"),
            also=("merge", "cluster"),
            kept=True,
        ),
    ] = None
    expect_modules: Annotated[
        tuple[str, ...],
        Option("these are loaded: nvidia-peermem, nvidia-fs, gdrcopy", "NAME,..", several(name), kept=True),
    ] = ()
    expect_ports: Annotated[
        int | None, Option("the node has N active RDMA ports", "N", count, kept=True, to_nodes=True)
    ] = None
    expect_idle: Annotated[bool, Option("no process is on the GPUs", kept=True)] = False
    cuda_version: Annotated[
        str | None,
        Option(
            "the driver and the GPUs support this CUDA version",
            "X.Y",
            matching(r"[0-9]{1,2}(\.[0-9]{1,2}){0,2}", "12.4"),
            kept=True,
        ),
    ] = None
    gpus: Annotated[
        tuple[str, ...], Option("test only these GPUs: index, UUID or PCI address", "ID,..", several(text), kept=True)
    ] = ()
    require_workload: Annotated[
        bool,
        Option(
            "a busy, untested GPU makes the run undecided",
            details="So does a run in which no kernel ran at all.",
            kept=True,
        ),
    ] = False
    strict: Annotated[
        bool,
        Option(
            "every warning and outlier is a cause, and a check that could not look is undecided",
            details="A check is undecided only on a live node, and not if that node's --skip names it. A warning can"
            " then taint a node. An outlier never does. A warning of logged errors whose cause is not known stays a"
            " warning.",
            also=("merge",),
            kept=True,
            to_nodes=True,
        ),
    ] = False
    findings: Annotated[
        dict[str, Weight],
        Option(
            "change how much a finding counts: ignore, warn or fail",
            "CODE=WEIGHT",
            pairs(name, one_of("ignore", "warn", "fail", warning="warn", failure="fail")),
            details="The report still shows the finding, and says that it was changed. If a cause is ignored or only"
            " warns, its symptoms become causes.",
            kept=True,
        ),
    ] = {}
    harmless_lines: Annotated[
        tuple[str, ...],
        Option(
            "a log line that holds this text is no unexplained error; * stands for any text",
            "TEXT",
            several(text, commas=False),
            details="Upper and lower case are the same. Copy the text from the warning.",
            kept=True,
        ),
    ] = ()
    site: Annotated[
        dict[str, Any],
        Option(
            "settings for your own validators",
            "KEY=VALUE",
            values.table,
            details="A capture does not keep them, since one may be a secret.",
        ),
    ] = {}

    wait: Annotated[
        float,
        Option(
            "retry what can heal by waiting, up to this long",
            "DURATION",
            duration,
            details="It validates again as soon as the node changes, and at least every 30 s. A cause that waiting"
            " cannot fix ends the wait at once.",
            default="0",
            heading="time",
        ),
    ] = 0.0
    probe_timeout: Annotated[
        float,
        Option(
            "limit for one call to the driver, one program or one read",
            "DURATION",
            time_limit,
            details="Eight large GPUs without persistence mode can need tens of seconds to start.",
            also=("merge",),
            kept=True,
        ),
    ] = 60.0
    timeout: Annotated[
        float | None,
        Option(
            "limit for the whole run",
            "DURATION",
            time_limit,
            details="With --load-test, the default grows by its duration plus 1 minute.",
            default="the wait plus 10m",
        ),
    ] = None

    fix: Annotated[
        bool,
        Option(
            "make or correct the links in /dev/char",
            details="It never loads a module.",
            heading="the only options that change the node",
            changes_node=True,
        ),
    ] = False
    load_modules: Annotated[bool, Option("load missing kernel modules", changes_node=True)] = False

    node_name: Annotated[
        str | None,
        Option(
            "this node's name in reports and in the cluster; turns on the checks that ask the API",
            "NAME",
            text,
            heading="Kubernetes",
            kept=True,
        ),
    ] = None
    kubeconfig: Annotated[
        str | None,
        Option(
            "how to reach the API",
            "FILE",
            path,
            details="`cluster`, `status` and `ungate` then try ~/.kube/config.",
            default="$KUBECONFIG, or the pod's service account",
            also=("cluster", "ungate", "status"),
            reads_file=True,
        ),
    ] = None
    namespace: Annotated[
        str | None, Option("where the workload pod runs", "NAME", text, default="our own", kept=True)
    ] = None
    workload_image: Annotated[
        str | None,
        Option(
            "also start a test pod from this gpuvalidate image",
            "IMAGE",
            text,
            details="It needs --node-name and the API.",
            kept=True,
        ),
    ] = None
    runtime_class: Annotated[str | None, Option("the RuntimeClass that GPU pods use", "NAME", text, kept=True)] = None

    format: Annotated[
        Literal["text", "npd"],
        Option(
            "npd: one line and Node Problem Detector's exit codes",
            "text|npd",
            one_of("text", "npd"),
            details="The line has at most 80 bytes. It names a GPU by its index, and a suffix such as (+1) counts"
            " further causes.",
            heading="output (a FILE of - is stdout)",
            not_in_a_job=True,
        ),
    ] = "text"
    json: Annotated[str | None, report_file("write the report as JSON", "json", "fleet_json")] = None
    junit_xml: Annotated[str | None, report_file("write the report as JUnit XML", "junit", "fleet_junit")] = None
    html: Annotated[str | None, report_file("write the report as one HTML page", "html", "fleet_html")] = None
    textfile: Annotated[
        str | None, report_file("write Prometheus metrics for the textfile collector", "prometheus", not_in_a_job=False)
    ] = None
    termination_log: Annotated[
        str | None,
        report_file("write the causes, short enough for kubectl describe", "termination", "fleet_termination"),
    ] = None
    state_dir: Annotated[
        str | None,
        Option(
            "where runs keep their history", "DIR", path, default="nothing is kept", heading="history", also=("accept",)
        ),
    ] = None
    log_level: Annotated[
        str,
        Option(
            "debug, info, warning or error; logs go to stderr",
            "LEVEL",
            one_of("debug", "info", "warning", "error", warn="warning"),
            details="debug shows each path that is read and each command that is run.",
            heading="logs",
            also=("merge", "cluster", "ungate", "status"),
        ),
    ] = "warning"
    log_format: Annotated[
        Literal["text", "json"],
        Option(
            "how log lines look", "text|json", one_of("text", "json"), also=("merge", "cluster", "ungate", "status")
        ),
    ] = "text"

    # These are no options.
    flags: tuple[str, ...] = ()  # the names of those that the command line gave, such as "expect-gpus"
    configured: tuple[str, ...] = ()  # the names of those whose value comes from the config file
    config_file: str = ""  # its absolute path

    @property
    def run_limit(self) -> float:
        """Seconds that the whole run may take."""
        if self.timeout is not None:
            return self.timeout
        limit = self.wait + 600
        if self.load_test:
            limit += self.load_test + 60
        return limit
