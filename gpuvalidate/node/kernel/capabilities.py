"""A GPU's compute capability by its name, for nvidia-smi's output, which prints none."""

import re

# The first pattern that matches a whole word of the name counts. Names are those of NVIDIA's lists of supported GPUs.
BY_NAME = (
    (r"GB10", (12, 1)),
    (r"G?B300", (10, 3)),
    (r"G?B[12]00", (10, 0)),
    (r"RTX PRO \d+|RTX 50[5-9]0|RTX 6000D", (12, 0)),
    (r"G?H[128]00|H20", (9, 0)),
    (r"Ada|L40S?|L4|L20?|RTX 40[5-9]0|RTX 3050 A", (8, 9)),
    (r"AX?[18]00X?|A30|PG50[69]", (8, 0)),
    (r"A40|A10[GM]?|A16|A2|RTX A\d+H?|RTX 30[5-9]0(Ti)?|RTX 2050|MX570|CMP [79]0HX", (8, 6)),
    (r"T4G?|T\d{3,4}E?|Quadro RTX|TITAN RTX|RTX 20[6-8]0|GTX 16\d0|MX[45]50|CMP [345]0HX", (7, 5)),
    (r"G?V100S?|TITAN V", (7, 0)),
    (r"G?P100", (6, 0)),
    (r"P40?|P6|Quadro P\d+|GTX? 10[3-8]0|TITAN Xp|Pascal", (6, 1)),
    (r"M60?|M40?|GTX 9[5-8]0|GTX TITAN X", (5, 2)),
    (r"M10|GTX 750", (5, 0)),
    (r"K80", (3, 7)),
    (r"K[24]0[cmXs]*", (3, 5)),
)


def capability_of(name: str) -> tuple[int, int] | None:
    """Return the capability of the model with this name, or None if it is not known."""
    name = re.sub(r"\w*\.\.\.$", "", name)  # nvidia-smi's table cuts a long name, and A10... may be an A100
    return next((capability for pattern, capability in BY_NAME if re.search(rf"\b(?:{pattern})\b", name)), None)
