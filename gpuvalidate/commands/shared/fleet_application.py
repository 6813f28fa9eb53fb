"""`merge --python`: judge one environment against the GPUs and the driver in each node's report."""

from msgspec.structs import replace

from gpuvalidate.api.settings import Settings
from gpuvalidate.commands.shared.replaying import report_of
from gpuvalidate.inputs.kind import Replay
from gpuvalidate.inputs.recording import Recording
from gpuvalidate.inventory import APP, Inventory
from gpuvalidate.node.probes.nvml import Gpu, Nvml, printed_survey
from gpuvalidate.node.system.machine import host_name, version_key
from gpuvalidate.report.model import Report
from gpuvalidate.report.node_only import node_only
from gpuvalidate.run.application import as_facts, read_apart

NODES_DIFFER = "The other nodes may need another build, so run merge again with the new one"
Models = tuple[tuple[str, str], ...]  # each GPU model's name and, if the report has it, its compute capability


class FleetApplication:
    """The environment is read once, and judged once for each kind of node."""

    def __init__(self, settings: Settings) -> None:
        """Raises UsageError."""
        self._python = settings.python
        self._facts = as_facts(read_apart(settings), Settings(python=settings.python))
        self._judged: dict[tuple[str, str, Models], Report] = {}

    def added_to(self, reports: list[Report]) -> list[Report]:
        """Return the nodes' reports with the verdict on this application, in place of any on another."""
        reports = [self._added_to(report) for report in reports]
        if len(self._judged) > 1:
            for cause in (cause for judged in self._judged.values() for cause in judged.causes):
                cause.fix += f". {NODES_DIFFER}"
        return reports

    def _added_to(self, report: Report) -> Report:
        seen = report.seen
        kind = seen.driver, seen.cuda, _models(seen)
        if kind not in self._judged:
            replay = Replay(facts=self._facts | _facts_of(*kind), source="a report")
            self._judged[kind] = report_of(replay, "a report", python=self._python, only=(APP,))
        judged, own = self._judged[kind], node_only(report)
        results = [replace(result) for result in judged.checks if result.validator == APP]
        notes = [f"Application: {', '.join(result.notes)}" for result in results if result.notes]
        both = replace(
            own,
            causes=own.causes + judged.causes,
            warnings=own.warnings + judged.warnings,
            problems=own.problems + judged.problems,
            notices=list(dict.fromkeys(own.notices + notes)),
            checks=[result for result in own.checks if result.validator != APP] + results,
            inventory=own.inventory | {"applications": judged.seen.applications},
        )
        if both.causes or both.problems:
            both.settle()
        return both


def _models(seen: Inventory) -> Models:
    known = {name: features.compute_capability for name, features in seen.gpu_features.items()}
    names = [gpu.name or "unnamed GPU" for gpu in seen.gpus or ()] or list(known)
    return tuple((name, known.get(name, "")) for name in sorted(set(names)))


def _facts_of(driver: str, cuda: str, models: Models) -> dict[str, object]:
    """Return the facts of a node that has one GPU of each model."""
    gpus = [
        Gpu(index=index, address=f"0000:{index:02x}:00.0", name=name, capability=_pair(capability))
        for index, (name, capability) in enumerate(models)
    ]
    recording = Recording()
    recording.add(host_name, value="any")
    recording.add(printed_survey, value=Nvml(gpus=gpus, driver_version=driver or None, cuda_version=_pair(cuda)))
    return recording.facts


def _pair(version: str) -> tuple[int, int] | None:
    numbers = version_key(version)
    if len(numbers) < 2:
        return None
    return numbers[0], numbers[1]
