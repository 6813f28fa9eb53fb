"""Compare a capture's NVML facts with nvidia-smi's output, field by field: compare_nvml.py CAPTURE OUTPUT

Exits 1 if a field differs that cannot change by itself between two readings.
"""

import sys
from collections import Counter
from collections.abc import Iterator
from typing import Any

import msgspec

from gpuvalidate.diff.steady import varies
from gpuvalidate.inputs.replay import open_replay
from gpuvalidate.node.access.facts import split_label
from gpuvalidate.node.probes.nvml import Gpu, Nvml

VARYING = {field.name for field in msgspec.inspect.type_info(Gpu).fields if varies(field.type)}
# `diff` shows a change of these, and yet they can change between two readings.
MAY_DRIFT = {"power_limit_watts", "pcie_width", "instances"}
BOOKKEEPING = {"index", "unanswered", "declined", "asked"}


def survey_in(path: str) -> Nvml:
    for label, entry in open_replay(path).facts.items():
        if split_label(label)[0] in ("nvml_survey", "printed_survey") and entry.get("value"):
            return msgspec.convert(entry["value"], Nvml)
    sys.exit(f"{path} holds no answer of NVML")


def verdict_on(field: str, ours: Any, theirs: Any) -> str:
    if ours == theirs:
        return "same"
    if field in VARYING | MAY_DRIFT and not isinstance(ours, str):  # a UUID or a serial number must agree
        return "changed"
    return "DIFFERENT"


def compare(ours: Gpu, theirs: Gpu) -> Iterator[tuple[str, str]]:
    """For each field, a verdict and a line that shows both values."""
    for field in Gpu.__struct_fields__:
        if field in BOOKKEEPING:
            continue
        our_value, their_value = getattr(ours, field), getattr(theirs, field)
        if field in theirs.unrecorded and field != "failure":
            yield "not printed", f"{ours.address} {field}: {our_value}"
        else:
            line = f"{ours.address} {field}: {our_value}, and nvidia-smi says {their_value}"
            yield verdict_on(field, our_value, their_value), line


def main(capture: str, output: str) -> int:
    ours = {gpu.address: gpu for gpu in survey_in(capture).gpus}
    theirs = {gpu.address: gpu for gpu in survey_in(output).gpus}
    if not ours or ours.keys() != theirs.keys():
        print(f"We list the GPUs {list(ours)}, and nvidia-smi lists {list(theirs)}")
        return 1
    counts: Counter[str] = Counter()
    for address in ours:
        for verdict, line in compare(ours[address], theirs[address]):
            counts[verdict] += 1
            print(f"{verdict:<12}{line}")
    print("fields: " + ", ".join(f"{count} {verdict}" for verdict, count in counts.most_common()))
    return int(counts["DIFFERENT"] > 0)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
