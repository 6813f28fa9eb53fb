"""How many of a fleet's GPUs ran a kernel. A busy GPU runs none, and its node can still pass."""

from msgspec import Struct

from gpuvalidate.report.model import Report
from gpuvalidate.text import counted


class Kernels(Struct):
    """How many GPUs ran a kernel."""

    gpus: int = 0  # all that the reports show
    ran: int = 0  # those on which it ran to its end
    untested: list[str] = []  # the nodes on which some GPU ran none, or whose report shows no GPU

    @property
    def summary(self) -> str:
        return f"{self.ran} of {counted(self.gpus, 'GPU')} ran a kernel"

    @property
    def shortfall(self) -> str:
        """A few words on the GPUs that ran no kernel. Empty if there are none."""
        if self.ran < self.gpus:
            return f"{self.gpus - self.ran} of {counted(self.gpus, 'GPU')} ran no kernel"
        if self.untested:
            return f"no kernel ran on {counted(len(self.untested), 'node')}"
        return ""


def count_kernels(nodes: list[Report]) -> Kernels:
    total = Kernels()
    for report in nodes:
        ran, gpus = report.kernels
        total.ran += ran
        total.gpus += gpus
        if ran < gpus or not ran:
            total.untested.append(report.node)
    return total
