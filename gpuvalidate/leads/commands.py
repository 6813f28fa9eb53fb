"""The commands that settle a lead. Each is written once, here."""

from msgspec import Struct

from gpuvalidate.leads.places import Place

CLUSTER = "gpuvalidate cluster --image IMAGE --namespace gpuvalidate --service-account gpuvalidate-node"


class Command(Struct, frozen=True):
    """One command, in a form for each thing that the text can show of the place. Its names are in braces."""

    plain: str
    advice: str = ""  # how to fill it in, or to read its answer
    where: str = ""  # where to run the plain form
    over_ssh: str = ""  # if the text names the host
    on_kubernetes: str = ""  # if the text is kubectl's

    def at(self, place: Place) -> tuple[str, str]:
        """Return the command line for this place, and the advice that goes with it."""
        names = {
            "host": place.host,
            "node": place.node or place.host or "NODE",
            "pod": place.pod or "POD",
            "namespace": place.namespace or "NAMESPACE",
        }
        form, advice = self.plain, [self.where, self.advice]
        if self.on_kubernetes and (place.node or place.pod):
            form, advice = self.on_kubernetes, [self.advice]
        elif self.over_ssh and place.host:
            form, advice = self.over_ssh, [self.advice]
        if "{node}" in form and names["node"] == "NODE":
            advice.append("NODE is the pod's node, which kubectl get pods -o wide shows")
        if "IMAGE" in form:
            advice.append("IMAGE is a gpuvalidate image that the nodes can pull")
        return form.format_map(names), ". ".join(filter(None, advice))


def _on_the_node(options: str = "", advice: str = "") -> Command:
    """Return a run on the node, with options that `gpuvalidate cluster` takes too."""
    run = f"sudo gpuvalidate {options}".strip()
    return Command(
        run,
        advice,
        where="Run the command on the node where it happened",
        over_ssh=f"ssh -t {{host}} {run}",
        on_kubernetes=f"{CLUSTER} --nodes {{node}} {options}".strip(),
    )


NODE = _on_the_node()
RECENT_EVENTS = _on_the_node("--since 1h", "Give --since a time that reaches back to the error")
KUBERNETES_NODE = Command(f"{CLUSTER} --nodes {{node}}")
EVERY_NODE = Command(CLUSTER)
EVENTS_OF_ALL_NODES = Command(
    f"{CLUSTER} --since 1h",
    "Without Kubernetes, run gpuvalidate --since 1h --json FILE on each node, and give the files to gpuvalidate merge",
)
CONTAINER = Command(
    "gpuvalidate",
    "A fault of the job's own container or environment shows only when gpuvalidate runs in there",
    over_ssh=NODE.over_ssh,
    on_kubernetes=NODE.on_kubernetes,
)
GPU_PROCESSES = Command(
    "nvidia-smi --query-compute-apps=gpu_bus_id,pid,name,used_memory --format=csv",
    "On the node, the command shows who else is on the GPU",
)
POD_EVENTS = Command("kubectl describe pod --namespace {namespace} {pod}")
LAST_POD_LOG = Command("kubectl logs --previous --namespace {namespace} {pod}")
RUNTIME_CLASSES = Command("kubectl get runtimeclass")
SLURM_GRES = Command("sinfo --Node --format '%N %P %t %c %m %G'")
SLURM_MEMORY = Command("sacct --jobs JOB --format JobID,State,ReqMem,MaxRSS,MaxRSSNode")
SHARED_MEMORY = Command(
    "df -h /dev/shm",
    "Run the command in the job's container. Docker gives more with --shm-size, and a pod with an emptyDir in memory",
)
INTERFACES = Command("ip -brief address", "Run the command where the job ran, on each node")
CUDA_VERSION_ON_THE_NODE = Command(
    "sudo gpuvalidate --cuda-version X.Y",
    "X.Y is the CUDA version that the image asks for",
    where=NODE.where,
    on_kubernetes="kubectl debug node/{node} -it --profile=sysadmin --image=IMAGE --"
    " gpuvalidate --host-root /host --cuda-version X.Y",
)

# The application's own stack
APPLICATION = Command(
    "gpuvalidate --python PATH",
    "PATH is the program's own Python, or its environment. Run the command where the program ran",
)
CUDA_VERSION = Command(
    "gpuvalidate --cuda-version X.Y",
    "Run the command where the program ran, with the CUDA version that it was built for",
)
FAILING_CALL = Command("CUDA_LAUNCH_BLOCKING=1 PROGRAM", "Run the program like this, so that it stops at the call")
NCCL_LOG = Command("NCCL_DEBUG=INFO PROGRAM", "Run the job like this, and look at the first NCCL WARN of any rank")
