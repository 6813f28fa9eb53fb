"""Small helpers for the sentences in a report."""

import re


def natural(name: str) -> list[tuple[str, int]]:
    """A sort key that puts gpu-2 before gpu-10."""
    return [(text, int(number or -1)) for text, number in re.findall(r"([^0-9]*)([0-9]{0,18})", name)]


def is_number(value: object) -> bool:
    """Whether it is a number that is finite, also after some arithmetic."""
    return isinstance(value, int | float) and abs(value) < 1e300


def figure(value: float) -> str:
    """A number to four digits, such as `54.12`. A larger one keeps all digits before the point."""
    if 1000 <= abs(value) < 1e15:
        return f"{value:.0f}"
    return f"{value:.4g}"


def amount(value: float | str, unit: str) -> str:
    """Such as `54.12 GB/s`."""
    if not isinstance(value, str):
        value = figure(value)
    return f"{value} {unit}".rstrip()
