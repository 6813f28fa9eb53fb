"""What pdsh, clush, srun, ansible and the like printed. Each host's own lines are of some other kind."""

from gpuvalidate.inputs import hosts
from gpuvalidate.inputs.kind import Kind, Shows

KIND = Kind(
    name="the output of several hosts",
    shows=Shows.ANYTHING,
    recognize=lambda given: not given.is_one_json_value and hosts.is_labelled(given),
    open=hosts.by_host,
    order=10,
    offered=False,
)
