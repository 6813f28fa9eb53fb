"""A small DRA driver named gpu.nvidia.com, for the test cluster's kubelet. It prepares any claim, with no device file.

Run it under `cluster exec` with Debian's Python, which has grpc. It ends when its stdin closes.
"""

import concurrent.futures
import os
import re
import sys

import grpc

DRIVER = b"gpu.nvidia.com"
SOCKET = "/var/lib/kubelet/plugins_registry/gpu.nvidia.com-reg.sock"


def field(number, data):
    """Encode one protobuf field of fewer than 128 bytes."""
    return bytes([number << 3 | 2, len(data)]) + data


def describe_plugin(request, context):
    return field(1, b"DRAPlugin") + field(2, DRIVER) + field(3, SOCKET.encode()) + field(4, b"v1.DRAPlugin")


def accept_claims(request, context):
    """Answer with a map from each claim's UID to an empty result."""
    uids = re.findall(rb"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}", request)
    return b"".join(field(1, field(1, uid) + field(2, b"")) for uid in uids)


def service(name, **methods):
    handlers = {method: grpc.unary_unary_rpc_method_handler(answer) for method, answer in methods.items()}
    return grpc.method_handlers_generic_handler(name, handlers)


services = [
    service("pluginregistration.Registration", GetInfo=describe_plugin, NotifyRegistrationStatus=lambda *_: b""),
    service(
        "k8s.io.kubelet.pkg.apis.dra.v1.DRAPlugin",
        NodePrepareResources=accept_claims,
        NodeUnprepareResources=accept_claims,
    ),
]
server = grpc.server(concurrent.futures.ThreadPoolExecutor(4), services)
server.add_insecure_port(f"unix://{SOCKET}")
server.start()
sys.stdin.read()
server.stop(0).wait()
if os.path.exists(SOCKET):
    os.remove(SOCKET)
