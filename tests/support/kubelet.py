"""A kubelet and its GPU plugin on a simulated node."""

import contextlib
import json
import threading

FOLDER = "/var/lib/kubelet/device-plugins"
PLUGIN_SOCKET, CHECKPOINT = f"{FOLDER}/nvidia-gpu.sock", f"{FOLDER}/kubelet_internal_checkpoint"
PLUGIN_PID = 2400
POD, OTHER_POD = "7d9f0000-1111-2222-3333-444455556666", "0a0a0000-1111-2222-3333-444455556666"


def kubelet(node, devices=None, socket=PLUGIN_SOCKET, program="nvidia-device-plugin", **plugin):
    """Files and processes only: nobody listens. `devices` maps resources to healthy IDs, by default every GPU."""
    node.process(900, "/usr/bin/kubelet")
    node.socket(f"{FOLDER}/kubelet.sock")
    if socket:
        node.socket(socket)
        node.process(PLUGIN_PID, program, host=False, **plugin)
    if devices is None:
        devices = {"nvidia.com/gpu": [node.uuid(index) for index in range(node.gpus)]}
    node.write(CHECKPOINT, json.dumps({"Data": {"PodDeviceEntries": None, "RegisteredDevices": devices}}), 0o600)
    return node


@contextlib.contextmanager
def greeting(node, path):
    """Greet each caller as a gRPC server does, and collect what each one sent."""
    heard = []

    def serve():
        with contextlib.suppress(OSError):
            while True:
                with listener.accept()[0] as caller:
                    caller.sendall(b"\0\0\0\4\0\0\0\0\0")
                    heard.append(b"".join(iter(lambda: caller.recv(4096), b"")))

    with node.listen(path) as listener:
        (thread := threading.Thread(target=serve, daemon=True)).start()
        try:
            yield heard
        finally:
            listener.shutdown(2)
            thread.join(5)


def give_to_pod(node, ids):
    kubelet(node)
    entry = {"PodUID": POD, "ContainerName": "main", "ResourceName": "nvidia.com/gpu", "DeviceIDs": ids}
    node.write(CHECKPOINT, json.dumps({"Data": {"PodDeviceEntries": [entry]}}))


def run_pod(node, uid):
    node.process(
        3000, "/pause", host=False, cgroup=f"/kubepods.slice/kubepods-pod{uid.replace('-', '_')}.slice/a.scope"
    )
