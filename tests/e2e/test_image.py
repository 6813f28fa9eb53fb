"""The image: its size, what the GPU Operator needs of it, and how it stands up to its surroundings."""

import json

import pytest

from tests.e2e.kube import finished
from tests.support import load_parts
from tests.support.node import Node

pytestmark = pytest.mark.e2e

LOCKED_DOWN = {"runAsUser": 4321, "runAsGroup": 4321, "readOnlyRootFilesystem": True, "capabilities": {"drop": ["ALL"]}}


def run(cluster, namespace, image, mounts=(), env=(), name="run", **container):
    """Run the image as an unknown user on a read-only root. `mounts` maps its paths to this machine's."""
    mounts = list(enumerate(dict(mounts).items()))
    container |= {
        "image": image,
        "securityContext": LOCKED_DOWN,
        "env": [{"name": key, "value": value} for key, value in dict(env).items()],
        "volumeMounts": [{"name": f"v{i}", "mountPath": path, "readOnly": True} for i, (path, _) in mounts],
    }
    volumes = [{"name": f"v{i}", "hostPath": {"path": str(source)}} for i, (_, source) in mounts]
    return cluster.run_pod(namespace, name, container, volumes=volumes, automountServiceAccountToken=False)


def test_our_layers_are_at_most_50_mb_compressed(tools, built_image, tmp_path):
    def layers(name):
        tools.script("buildah", "push", "--quiet", name, f"oci:{tmp_path}")
        digest = json.loads((tmp_path / "index.json").read_text())["manifests"][-1]["digest"]
        return json.loads((tmp_path / "blobs" / digest.replace(":", "/")).read_text())["layers"]

    ours = layers(built_image)[len(layers("localhost/base:latest")) :]
    size = sum(layer["size"] for layer in ours)
    print(f"our layers: {size / 1e6:.1f} MB")
    assert all(layer["mediaType"].endswith("gzip") for layer in ours)
    assert 10e6 < size <= 50e6


def test_it_defaults_to_root_and_asks_for_no_gpu(tools, built_image):
    config = json.loads(tools.script("buildah", "inspect", "--type=image", built_image).stdout)["OCIv1"]["config"]
    assert not config.get("User")
    assert "NVIDIA_VISIBLE_DEVICES=void" in config["Env"]


def test_it_has_what_the_operator_needs_and_no_driver(cluster, namespace, image):
    script = """set -e
        test "$(</etc/ld.so.conf.d/nvidia.conf)" = "$(cat /etc/ld.so.conf.d/nvidia.conf)"
        rm -f /nothing
        timeout 0.2 sleep infinity || test $? = 124
        nvidia-validator --help >/dev/null
        find / -xdev -name 'libcuda*' -o -name 'libnvidia*' 2>/dev/null || true
        cd /opt/gpuvalidate
        test $(find . -name '*.py' | wc -l) = $(find . -name '*.pyc' | wc -l)
        echo fine"""
    done = run(cluster, namespace, image, command=["sh", "-c", script])
    assert (done["exitCode"], done["log"]) == (0, "fine\n")


def test_it_can_load_nccl_and_what_nccl_needs_for_rdma(cluster, namespace, image):
    script = """if True:
        import ctypes
        version = ctypes.c_int()
        ctypes.CDLL("/nccl/libnccl.so.2").ncclGetVersion(ctypes.byref(version))
        ctypes.CDLL("libibverbs.so.1").ibv_get_device_list
        ctypes.CDLL("libmlx5.so.1")
        print(version.value, open("/etc/libibverbs.d/mlx5.driver").read())"""
    command = ["/opt/gpuvalidate/python/bin/python3", "-Ic", script]
    done = run(cluster, namespace, image, {"/nccl": load_parts.nccl().parent}, command=command)
    assert done["log"].split() == ["22105", "driver", "mlx5"]


def test_a_driver_where_gke_mounts_it_is_found(cluster, namespace, image, node):
    node.healthy(libdir="/usr/local/nvidia/lib64", bindir="/usr/local/nvidia/bin")
    mounts = {"/usr/local/nvidia": node / "/usr/local/nvidia"}
    smi = run(cluster, namespace, image, mounts, name="smi", command=["sh", "-c", "nvidia-smi"])
    assert (smi["exitCode"], smi["log"]) == (0, "NVIDIA-SMI\n")


@pytest.mark.parametrize("command", [["gpuvalidate"], ["sh", "-c", "gpuvalidate"]], ids=["exec", "sh"])
def test_the_hosts_libc_on_the_library_path_is_reported(cluster, namespace, image, node, command):
    """This kernel has no NVIDIA module, so a simulated root, with the same /driver-root as the pod's, is judged."""
    host = Node(node.healthy() / "/driver-root", centos7=True)
    host.system()
    host.userspace()
    options = {"HOST_ROOT": "/simulated", "SCOPE": "container", "JSON": "-", "LOG_FORMAT": "json"}
    env = {"LD_LIBRARY_PATH": "/driver-root/lib64"} | {f"GPUVALIDATE_{key}": value for key, value in options.items()}
    surroundings = {"/driver-root": host.root, "/simulated": node.root}, env
    assert run(cluster, namespace, image, *surroundings, name="python", command=["python3", "-V"])["exitCode"]

    done = run(cluster, namespace, image, *surroundings, command=command)
    assert done["exitCode"] == 1, done["log"]
    causes = json.loads(done["log"])["causes"]
    assert any("libc.so.6" in str(cause) and "/driver-root/lib64" in str(cause) for cause in causes), causes


def test_kubectl_debug_node_runs_it(cluster, namespace, image, node):
    node.healthy()
    debug = ["debug", f"node/{cluster.node}", "-n", namespace, "--profile=sysadmin", f"--image={image}"]
    cluster.kubectl(*debug, "--", "gpuvalidate", "--host-root", f"/host{node.root}")
    assert cluster.wait_for_pod(namespace, finished)["status"]["phase"] == "Succeeded", cluster.describe(namespace)
