"""The container toolkit, container engines and CDI.

It reads the node's files, in node scope only. It starts no container, opens no engine socket, and runs programs only to
ask for their versions.

It judges the config that the running engine reads. A process counts as an engine only if it runs as root, in the host's
PID namespace. Where two containerds run, as on Bottlerocket and Talos, the kubelet's endpoint tells which one counts.
Of two toolkits, the one that the engine calls is judged. Files that a removed GPU Operator or DRA driver left behind do
not count.

A config that cannot be read leaves the run undecided. So does an engine of unknown version, unless every release reads
its config in the same way. Rootless engines, and programs inside the Docker snap, are not judged.
"""

from gpuvalidate import NotApplicable, Root, Validator
from gpuvalidate.arguments import fixture
from gpuvalidate.node.engines import crio, docker
from gpuvalidate.node.engines.bundles import BUNDLES, PLAIN
from gpuvalidate.node.engines.discovery import find_engines
from gpuvalidate.node.engines.engine import CDI_FOLDERS, Engine
from gpuvalidate.node.engines.injection import Injection, toolkit_in_use
from gpuvalidate.node.engines.oci_hooks import HOOK_FOLDERS
from gpuvalidate.node.engines.toolkit import Toolkit
from gpuvalidate.node.kernel.pci import PciDevice
from gpuvalidate.node.kubernetes.operator_paths import TOOLKIT_HOMES

validator = Validator(
    suite="gpuvalidate.suites.toolkit",
    scope="node",
    skip_heals=True,
    for_slurm=False,
    watches=(
        *TOOLKIT_HOMES,
        *CDI_FOLDERS,
        *HOOK_FOLDERS,
        *dict.fromkeys(layout.socket for layout in (PLAIN, *BUNDLES.values())),
        PLAIN.config,
        "/etc/containerd/conf.d",
        crio.DROP_INS,
        docker.CONFIG,
    ),
)


@fixture()
def toolkit(node: Root) -> Toolkit:
    """The installed container toolkit. Of several, the one that the engine calls."""
    if found := toolkit_in_use(node):
        return found
    raise NotApplicable("the NVIDIA Container Toolkit is not installed")


@fixture()
def engines(node: Root, gpus: list[PciDevice]) -> list[Engine]:
    """The node's container engines, each with the config that it reads."""
    if found := find_engines(node):
        return found
    raise NotApplicable("no container engine on this node")


@fixture()
def injection(node: Root, engines: list[Engine]) -> Injection:
    """How those engines give a container its GPUs."""
    return Injection(node, engines, toolkit_in_use(node))
