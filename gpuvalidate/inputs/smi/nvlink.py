"""Add what `nvidia-smi nvlink --status` printed to a survey."""

import re

from msgspec.structs import replace

from gpuvalidate.node.probes.nvml import Gpu, Nvml

GPU_LINE = re.compile(r"^GPU \d+: .*\(UUID: ([\w-]+)\)", re.MULTILINE)
LINK_LINE = re.compile(r"^[ \t]*Link \d+: (.*)", re.MULTILINE)


def with_nvlinks(survey: Nvml, status: str) -> Nvml:
    """The survey with the links of each GPU that the status tells about."""
    if not status.strip():  # nvidia-smi prints nothing when no GPU has NVLink
        return replace(survey, gpus=[_with_links(gpu, []) for gpu in survey.gpus])
    pieces = GPU_LINE.split(status)[1:]
    printed = dict(zip(pieces[::2], pieces[1::2], strict=True))
    most = max((len(LINK_LINE.findall(lines)) for lines in printed.values()), default=0)
    gpus = []
    for gpu in survey.gpus:
        links = _links(printed.get(gpu.uuid or "", ""), most)
        if links is None:
            gpus.append(gpu)
        else:
            gpus.append(_with_links(gpu, links))
    return replace(survey, gpus=gpus)


def _links(lines: str, most: int) -> list[bool] | None:
    """Whether each link is up. None if the lines do not say."""
    if speeds := LINK_LINE.findall(lines):
        return ["GB/s" in speed for speed in speeds]
    if "all links are inactive" in lines.lower():  # this does not say how many there are
        return [False] * max(most, 1)
    if "does not have or support" in lines:
        return []
    return None


def _with_links(gpu: Gpu, links: list[bool]) -> Gpu:
    return replace(gpu, nvlinks=links, asked=[*gpu.asked, "nvlinks"])
