"""The 80-byte line keeps the diagnosis, whichever way a summary names its GPU."""

import pytest

from gpuvalidate.node.probes.nvml import Gpu
from gpuvalidate.report.model import Finding, Report
from gpuvalidate.writers import npd

ADDRESS = "0000:3b:00.0"
UUID = "5f3a0c1e-1d2e-4f30-9a4b-0123456789ab"
WHOLE = Gpu(index=0, address=ADDRESS, uuid=f"GPU-{UUID}").label


@pytest.mark.parametrize(
    ("label", "short"),
    [
        (WHOLE, "GPU 0"),
        (Gpu(index=12, uuid=f"GPU-{UUID}").label, "GPU 12"),
        (Gpu(index=3, address=ADDRESS).label, "GPU 3"),
        (Gpu(address=ADDRESS, uuid=f"GPU-{UUID}").label, f"GPU {ADDRESS}"),
        (f"MIG-{UUID} of {WHOLE}", "MIG-5f3a0c1e of GPU 0"),
        ("GPU 1 (the second)", "GPU 1 (the second)"),
    ],
)
def test_the_gpus_name_is_short(label, short):
    cause = Finding("health.ecc-errors", "health", "node", f"{label} has uncorrectable ECC errors", [], "")
    line = npd.render(Report(node="", verdict="fail", causes=[cause]))
    assert line == f"health.ecc-errors: {short} has uncorrectable ECC errors\n"
