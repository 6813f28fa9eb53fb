"""Every option of every command. Each is a flag, a GPUVALIDATE_* variable and a config key.

To add one, add a row here and a field of the same name to the command's settings: Settings for RUN,
WatchSettings for WATCH, ClusterSettings for CLUSTER. The field holds the default.
"""

from gpuvalidate.options import values
from gpuvalidate.options.option import Option, Table, flatten, repeatable, switch
from gpuvalidate.options.values import count, duration, matching, name, one_of, output, pairs, path, several, text

_OUTPUT_TITLE = "output (a FILE of - is stdout)"
_weight = one_of("ignore", "warn", "fail", warning="warn", failure="fail")
_level = one_of("debug", "info", "warning", "error", warn="warning")
_driver_version = matching(r"[0-9]{2,4}(\.[0-9]{1,4}){0,2}", "550 or 550.90.12")
_cuda_version = matching(r"[0-9]{1,2}(\.[0-9]{1,2}){0,2}", "12.4")
_directories = several(path, commas=False)
_object_name = matching(r"[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?", "gpuvalidate or gpu-7")
_node_states = several(one_of("cordoned", "not-ready", notready="not-ready"))
_node_names = several(lambda word: _object_name(word.lower().removeprefix("node/")))

RUN: Table = {
    "what to run": {
        "only": repeatable(several(name), "V,..", "run only these validators or checks"),
        "skip": repeatable(several(name), "V,..", "leave out these validators or checks"),
        "markers": Option(text, "EXPR", "pytest marker expression: each validator, and workload", short="-m"),
        "keywords": Option(text, "EXPR", "pytest keyword expression", short="-k"),
        "workers": Option(count, "N", "run the checks in N xdist workers", short="-n"),
        "load-test": Option(duration, "DURATION", "also put the GPUs under load, for about this long"),
        "nccl-library": Option(path, "FILE", "the libnccl.so.2 that the load test uses"),
        "check-dirs": repeatable(_directories, "DIR", "a directory of your own checks, run as a validator"),
    },
    "where to look": {
        "host-root": Option(path, "DIR", "where the node's / is mounted"),
        "mounts": repeatable(pairs(values.node_path, path), "PATH=DIR", "a path of the node that is mounted apart"),
        "driver-root": Option(values.node_path, "DIR", "the driver's root as the node sees it (default: find it)"),
        "scope": Option(one_of("auto", "node", "container"), "auto|node|container", "what to judge (default: auto)"),
        "container-root": repeatable(_directories, "DIR", "also judge this root against the node's driver"),
        "library-path": Option(text, "VALUE", "the LD_LIBRARY_PATH that programs get in that container"),
        "pid": repeatable(several(count), "PID", "also judge this running process's view of the driver"),
        "replay": Option(
            values.input_file,
            "FILE",
            "judge a capture, nvidia-bug-report.log[.gz] or the output of nvidia-smi -q [-x]; - is stdin",
        ),
    },
    "what must hold": {
        "expect-gpus": Option(count, "N", "physical GPUs of the node, or devices given to the container"),
        "expect-driver": Option(_driver_version, "VERSION", "driver version or branch"),
        "expect-modules": repeatable(several(name), "NAME,..", "nvidia-peermem, nvidia-fs or gdrcopy must be loaded"),
        "expect-ports": Option(count, "N", "active RDMA ports of the node"),
        "expect-idle": switch("no process may be on the GPUs"),
        "cuda-version": Option(_cuda_version, "X.Y", "the CUDA version that workloads need"),
        "gpus": repeatable(several(text), "ID,..", "test only these GPUs: index, UUID or PCI address"),
        "require-workload": switch("a busy, untested GPU makes the run undecided"),
        "strict": switch("every warning is a cause, and a check that could not look is undecided"),
        "findings": repeatable(pairs(name, _weight), "CODE=WEIGHT", "ignore, warn or fail on a finding code"),
        "site": repeatable(values.table, "KEY=VALUE", "settings for your own validators"),
    },
    "time": {
        "wait": Option(duration, "DURATION", "retry what can heal by waiting, up to this long (default: 0)"),
        "probe-timeout": Option(values.time_limit, "DURATION", "limit for one probe or program run (default: 60s)"),
        "timeout": Option(values.time_limit, "DURATION", "limit for the whole run (default: the wait plus 10m)"),
    },
    "the only options that change the node": {
        "fix": switch("make or fix /dev/char links"),
        "load-modules": switch("load missing kernel modules"),
    },
    "Kubernetes": {
        "node-name": Option(text, "NAME", "this node's name in reports and in the cluster; turns on the API checks"),
        "kubeconfig": Option(path, "FILE", "how to reach the API (default: the pod's service account)"),
        "namespace": Option(text, "NAME", "where the workload pod runs (default: our own)"),
        "workload-image": Option(text, "IMAGE", "a gpuvalidate image; turns on the workload pod"),
        "runtime-class": Option(text, "NAME", "the RuntimeClass that GPU pods use"),
    },
    _OUTPUT_TITLE: {
        "format": Option(one_of("text", "npd"), "text|npd", "npd: one line and Node Problem Detector's exit codes"),
        "json": Option(output, "FILE", "write the report as JSON"),
        "junit-xml": Option(output, "FILE", "write the report as JUnit XML"),
        "html": Option(output, "FILE", "write the report as one HTML page"),
        "textfile": Option(output, "FILE", "write Prometheus metrics for the textfile collector"),
        "termination-log": Option(output, "FILE", "write the causes as a pod's termination message"),
        "state-dir": Option(path, "DIR", "where runs keep their history (default: nothing is kept)"),
        "log-level": Option(_level, "LEVEL", "debug, info, warning (default) or error; logs go to stderr"),
        "log-format": Option(one_of("text", "json"), "text|json", "how log lines look"),
    },
}
OPTIONS = flatten(RUN)


def _from_run(*names: str) -> dict[str, Option]:
    return {key: OPTIONS[key] for key in names}


_GATING = {
    "publish": switch("set the node condition GPUValidated, with an event for each change"),
    "taint": switch("add the taint gpuvalidate.io/failed on a failure, and remove it once it is proven healed"),
    "max-tainted": Option(
        matching(r"[0-9]{1,6}|(100|[0-9]{1,2})%", "5 or 10%"),
        "N|P%",
        "taint at most this many GPU nodes, or this share of them (default: 10%%; a share allows at least one)",
    ),
    "taint-on": repeatable(several(name), "CODE,..", "only these codes, validators or patterns taint (default: all)"),
    "taint-grace": Option(duration, "DURATION", "a cause that can heal taints only after this long (default: 5m)"),
}
_FLEET_EXPECTATIONS = {
    **_from_run("expect-driver"),
    "expect-nodes": Option(count, "N", "fewer nodes than this fail the run"),
    "strict": switch("every warning and outlier is a cause, and a check that could not look is undecided"),
    "baseline": Option(path, "FILE", "an earlier fleet's JSON report, to compare the nodes with"),
}

LIST: Table = {"what to list": _from_run("only", "skip", "check-dirs")}
EXPLAIN: Table = {"where to look": _from_run("check-dirs")}
ACCEPT: Table = {"the history": _from_run("state-dir")}
DIFF: Table = {"what to show": {"all": switch("shorten nothing, and also compare times, ids and readings")}}

# `capture` and `watch` take RUN too.
CAPTURE: Table = {"capturing": {"anonymize": switch("replace host names, UUIDs and serial numbers")}}
WATCH: Table = {
    "watching": {
        "interval": Option(values.time_limit, "DURATION", "the longest pause between runs (default: 1m)"),
        "listen": Option(values.address, "HOST:PORT", "no HOST is every address (default: 127.0.0.1:9405)"),
        "workload": switch("also run the checks that take a CUDA context or start a pod"),
    },
    "gating": {
        **_GATING,
        "hold": switch("with --taint: keep new pods off after an upgrade or a reboot, until a kernel has passed"),
    },
}

# `merge` and `cluster` take FLEET_OUTPUT too.
FLEET_OUTPUT: Table = {
    _OUTPUT_TITLE: _from_run("json", "junit-xml", "html", "termination-log", "log-level", "log-format")
}
MERGE: Table = {"what must hold": {**_FLEET_EXPECTATIONS, **_from_run("expect-gpus")}}
CLUSTER: Table = {
    "which nodes (default: every GPU node)": {
        "selector": Option(text, "LABELS", "the nodes with these labels"),
        "nodes": repeatable(_node_names, "A,..", "these nodes"),
        "leave-out": repeatable(_node_states, "cordoned,not-ready", "list such nodes, and do not validate them"),
        "kubeconfig": Option(path, "FILE", "default: $KUBECONFIG, the pod's service account, ~/.kube/config"),
    },
    "the Job on each node": {
        "image": Option(matching(r"\S+", "example.com/gpuvalidate:1"), "IMAGE", "a gpuvalidate image; required"),
        "namespace": Option(_object_name, "NAME", "it must allow privileged pods (default: the context's)"),
        "service-account": Option(_object_name, "NAME", "the pods' account; turns on the checks that ask the API"),
        "config-map": Option(_object_name, "NAME", "its key config.yaml is the config of each node's run"),
        "parallel": Option(count, "N", "nodes at a time (default: 50; a tenth under a load test)"),
        "node-timeout": Option(values.time_limit, "DURATION", "limit for one node, with the image pull (default: 15m)"),
        **_from_run("load-test", "nccl-library"),
    },
    "what must hold": {
        **_FLEET_EXPECTATIONS,
        **_from_run("expect-ports"),
        "max-failed": Option(count, "N", "stop once this many nodes have failed (default: never)"),
        "wait": Option(duration, "DURATION", "wait this long for nodes to join, be Ready and be upgraded (default: 0)"),
    },
    "gating": _GATING,
}

UNGATE_NODES: Table = {
    "which nodes (flags only)": {
        "all": switch("every node"),
        **{key: flatten(CLUSTER)[key] for key in ("nodes", "selector")},
    }
}
UNGATE: Table = {
    "more": {
        "only-passes": switch("remove only the condition, and only where it is True"),
        "kubeconfig": flatten(CLUSTER)["kubeconfig"],
        **_from_run("log-level", "log-format"),
    }
}

# One config file may serve every command, so it may hold any of these keys.
ALL_NAMES = frozenset(flatten(RUN, DIFF, CAPTURE, WATCH, FLEET_OUTPUT, MERGE, CLUSTER))
