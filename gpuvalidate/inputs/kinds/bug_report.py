"""What nvidia-bug-report.sh writes."""

from collections.abc import Iterator

from gpuvalidate.inputs.bug_report.facts import record_bug_report
from gpuvalidate.inputs.bug_report.sections import START, Sections
from gpuvalidate.inputs.kind import Kind, Replay, Shows
from gpuvalidate.inputs.nvidia import replay_with
from gpuvalidate.inputs.reading import LOG_LIMIT, Input
from gpuvalidate.inputs.recording import Recording
from gpuvalidate.report.model import Excerpt


def _open(given: Input) -> Iterator[Replay]:
    sections, recording = Sections(given.data), Recording()
    output = record_bug_report(recording, sections)
    excerpt = Excerpt(cut_short=not sections.whole, lists_the_bus=True, has_host_name=True)
    yield replay_with(output, recording, "nvidia-bug-report.log", excerpt)


KIND = Kind(
    name="nvidia-bug-report.log[.gz]",
    shows=Shows.FACTS,
    marks=(START,),
    open=_open,
    order=45,  # it quotes what other kinds are known by
    limit=LOG_LIMIT,
    quotes_logs=True,
)
