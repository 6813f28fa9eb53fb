"""The ResourceClaim of a workload pod, for nodes whose GPUs only DRA offers."""

from gpuvalidate.kube.api import Api, ApiError, Object, Resource

DRA_VERSIONS = ("v1", "v1beta2", "v1beta1")
DEVICE_CLASSES = {"gpu": "gpu.nvidia.com", "mig": "mig.nvidia.com"}  # by the device's type in a ResourceSlice
REQUEST = "gpu"


def create_claim(api: Api, namespace: str, metadata: Object, device_class: str) -> Resource:
    """Claim one device, in the newest version of the API that the cluster serves. Return where the claim is."""
    for version in DRA_VERSIONS:
        claims = Resource("resourceclaims", namespace, f"resource.k8s.io/{version}")
        try:
            api.create(claims, _manifest(claims.api, metadata, device_class))
        except ApiError as error:
            if error.status != 404 or version == DRA_VERSIONS[-1]:
                raise
        else:
            break
    return claims


def _manifest(api_version: str, metadata: Object, device_class: str) -> Object:
    request: Object = {"name": REQUEST, "exactly": {"deviceClassName": device_class}}
    if api_version.endswith("/v1beta1"):
        request = {"name": REQUEST, "deviceClassName": device_class}
    spec = {"devices": {"requests": [request]}}
    return {"apiVersion": api_version, "kind": "ResourceClaim", "metadata": metadata, "spec": spec}
