"""The Job that validates one node. It is k8s/node-job/job.yaml, bound to that node, with the report on stdout."""

from msgspec import Struct

from gpuvalidate.kube.api import Object
from gpuvalidate.kube.exclusion import affinity_against_new_pods

RUN_LABEL = "gpuvalidate.io/run"
LINGER_SECONDS = 300  # how long a killed run's finished Jobs stay


class JobSettings(Struct, frozen=True, kw_only=True):
    image: str
    namespace: str
    service_account: str | None = None
    config_map: str | None = None
    state_dir: str = ""  # on the node
    seconds: float = 900
    options: tuple[str, ...] = ()
    has_load_test: bool = False


def node_job(settings: JobSettings, run: str, name: str, node: str, extra_options: list[str]) -> Object:
    """Return the Job. It must start on a broken node, so it asks for no GPU or driver, and tolerates every taint."""
    labels = {"app.kubernetes.io/name": "gpuvalidate", "app.kubernetes.io/component": "node", RUN_LABEL: run}
    arguments = ["--host-root=/host"]
    volumes: list[Object] = [{"name": "host", "hostPath": {"path": "/", "type": "Directory"}}]
    mounts = [{"name": "host", "mountPath": "/host", "readOnly": True, "mountPropagation": "HostToContainer"}]
    if settings.config_map:
        arguments.append("--config=/etc/gpuvalidate/config.yaml")
        volumes.append({"name": "config", "configMap": {"name": settings.config_map}})
        mounts.append({"name": "config", "mountPath": "/etc/gpuvalidate", "readOnly": True})
    if settings.state_dir:  # it is not mounted, so the run only reads it, beneath /host: see history/borrowing.py
        arguments.append(f"--state-dir={settings.state_dir}")
    arguments += ["--termination-log=/dev/termination-log", "--json=-", "--log-format=json"]
    container = {
        "name": "gpuvalidate",
        "args": [*arguments, *extra_options, *settings.options],
        "image": settings.image,
        "imagePullPolicy": "IfNotPresent",
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "env": [
            {"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"},
            {"name": "GPUVALIDATE_NODE_NAME", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}},
            {"name": "GPUVALIDATE_NAMESPACE", "valueFrom": {"fieldRef": {"fieldPath": "metadata.namespace"}}},
        ],
        "securityContext": {"privileged": True, "readOnlyRootFilesystem": True, "runAsUser": 0},
        "volumeMounts": mounts,
        "resources": {"requests": {"cpu": "10m", "memory": "64Mi"}},
    }
    pod: Object = {
        "restartPolicy": "Never",
        "nodeName": node,
        "enableServiceLinks": False,
        "hostPID": True,
        "tolerations": [{"operator": "Exists"}],
        "volumes": volumes,
        "containers": [container],
    }
    if settings.has_load_test:
        pod["affinity"] = affinity_against_new_pods()
        # NCCL needs more than a pod's 64 MB of shared memory, and RoCE adapters have addresses only on the host.
        volumes.append({"name": "shm", "emptyDir": {"medium": "Memory"}})
        mounts.append({"name": "shm", "mountPath": "/dev/shm"})
        pod["hostNetwork"] = True
    if settings.service_account:
        pod["serviceAccountName"] = settings.service_account
    else:  # the default account may read nothing, which would leave the API checks undecided
        pod["automountServiceAccountToken"] = False
    return {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": {"name": name, "labels": labels},
        "spec": {
            "backoffLimit": 0,
            "activeDeadlineSeconds": int(settings.seconds) + 30,
            "ttlSecondsAfterFinished": LINGER_SECONDS,
            "template": {"metadata": {"labels": labels}, "spec": pod},
        },
    }
