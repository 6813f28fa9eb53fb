"""Which GPUs a health check has really judged. A query that got no answer is never good news."""

from collections.abc import Iterator

from gpuvalidate import SOME_GPU, Examined, NotApplicable, Note, Unreadable
from gpuvalidate.node.access.facts import NotRecorded
from gpuvalidate.node.probes.nvml import Gpu


def examined_gpus(gpus: list[Gpu], topic: str, *fields: str) -> Iterator[Examined | Note]:
    """End a check with this. It yields Examined for each GPU that told one of these fields and declined none.

    Then it raises if a query was refused or failed, if a replayed file lacks the fields, or if no GPU has them.
    """
    told = [gpu for gpu in gpus if _tells(gpu, fields)]
    silent = [gpu for gpu in gpus if gpu not in told]
    for gpu in told:
        yield Examined(gpu.subject)
    for gpu in silent:
        _raise_unless_unsupported(gpu, topic, fields)
    if not told:
        raise NotApplicable(_why_none_tells(gpus, topic))
    if silent:
        yield Note(f"{topic} of {len(told)} of {len(gpus)} GPUs")


def require_asked(gpus: list[Gpu], topic: str, field: str) -> None:
    """Raise NotRecorded if a replayed file lacks this field. Call it before concluding that no GPU is concerned."""
    if any(field not in gpu.asked for gpu in gpus):
        raise NotRecorded(f"the file does not hold the GPUs' {topic}")


def label_and_subject(gpus: list[Gpu]) -> tuple[str, str]:
    """Return how one finding about all of these GPUs names them, such as `3 GPUs`, and its subject."""
    if len(gpus) == 1:
        return gpus[0].label, gpus[0].subject
    return f"{len(gpus)} GPUs", SOME_GPU


def _tells(gpu: Gpu, fields: tuple[str, ...]) -> bool:
    """Whether the GPU gave a value for one of these fields, and declined none."""
    if any(field in gpu.declined for field in fields):
        return False
    return any(getattr(gpu, field) not in (None, []) for field in fields)


def _raise_unless_unsupported(gpu: Gpu, topic: str, fields: tuple[str, ...]) -> None:
    """Raise NotRecorded or Unreadable, unless the GPU simply does not have these fields."""
    for field in fields:
        require_asked([gpu], topic, field)
        if field not in gpu.declined:
            continue
        reason = f"{gpu.label} does not tell its {topic}: {gpu.declined[field]}"
        if gpu.declined[field].code is None:  # nvidia-smi printed a word that we do not know
            raise NotRecorded(reason)
        if not gpu.mig:  # MIG keeps the whole GPU's counters from the user of an instance
            raise Unreadable(reason)


def _why_none_tells(gpus: list[Gpu], topic: str) -> str:
    if any(gpu.mig for gpu in gpus):
        return f"in MIG mode the driver does not tell the {topic}"
    return f"no GPU tells its {topic}"
