"""Look up and convert the values in nvidia-smi's tree."""

import re
from collections.abc import Mapping
from typing import TypeVar
from xml.etree.ElementTree import Element

import pynvml

from gpuvalidate.node.probes.answers import Failure

Meaning = TypeVar("Meaning")

NOT_APPLICABLE = ("", "n/a", "not supported", "requested functionality has been deprecated")
DEPRECATION = re.compile(r"\[Deprecated\b.*")  # driver 610 adds this remark to values that it still prints
# What nvidia-smi prints for NVML's return codes.
RETURN_CODES = {
    "success": pynvml.NVML_SUCCESS,
    "uninitialized": pynvml.NVML_ERROR_UNINITIALIZED,
    "invalid argument": pynvml.NVML_ERROR_INVALID_ARGUMENT,
    "not supported": pynvml.NVML_ERROR_NOT_SUPPORTED,
    "insufficient permissions": pynvml.NVML_ERROR_NO_PERMISSION,
    "not found": pynvml.NVML_ERROR_NOT_FOUND,
    "insufficient external power": pynvml.NVML_ERROR_INSUFFICIENT_POWER,
    "driver not loaded": pynvml.NVML_ERROR_DRIVER_NOT_LOADED,
    "timeout": pynvml.NVML_ERROR_TIMEOUT,
    "interrupt request issue": pynvml.NVML_ERROR_IRQ_ISSUE,
    "nvml shared library not found": pynvml.NVML_ERROR_LIBRARY_NOT_FOUND,
    "function not found": pynvml.NVML_ERROR_FUNCTION_NOT_FOUND,
    "corrupted inforom": pynvml.NVML_ERROR_CORRUPTED_INFOROM,
    "gpu is lost": pynvml.NVML_ERROR_GPU_IS_LOST,
    "gpu requires reset": pynvml.NVML_ERROR_RESET_REQUIRED,
    "gpu access blocked by the operating system": pynvml.NVML_ERROR_OPERATING_SYSTEM,
    "driver/library version mismatch": pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH,
    "in use by another client": pynvml.NVML_ERROR_IN_USE,
    "insufficient memory": pynvml.NVML_ERROR_MEMORY,
    "insufficient resources": pynvml.NVML_ERROR_INSUFFICIENT_RESOURCES,
    "unknown error": pynvml.NVML_ERROR_UNKNOWN,
    "err!": pynvml.NVML_ERROR_UNKNOWN,
}
FLAGS = {"yes": True, "no": False, "enabled": True, "disabled": False, "active": True, "not active": False}


class Absent(Exception):
    """The output has no such line."""


class Declined(Exception):
    """nvidia-smi printed an error, or a word that we do not know, in place of the value."""

    def __init__(self, printed: str) -> None:
        super().__init__(printed)
        self.failure = Failure("nvidia-smi", RETURN_CODES.get(printed.lower()), printed[:200])


def printed(element: Element, *paths: str) -> str:
    """The text at the first of these paths that exists. A section printed as one value gives that. Raises Absent."""
    for path in paths:
        found = element
        for tag in path.split("/"):
            child = found.find(tag)
            if child is None:
                break
            found = child
        else:
            return _own_text(found)
        if found is not element and not len(found) and _own_text(found):
            return _own_text(found)
    raise Absent


def _own_text(element: Element) -> str:
    return DEPRECATION.sub("", element.text or "").strip().strip("[]")


def text(element: Element, *paths: str) -> str | None:
    """Like `printed`, but None for N/A. Raises Declined for an error."""
    value = printed(element, *paths)
    if value.lower() in NOT_APPLICABLE:
        return None
    if RETURN_CODES.get(value.lower()):
        raise Declined(value)
    return value


def number(element: Element, *paths: str) -> int | None:
    """The whole number in a value such as `33 C`, `16x` or `P8`."""
    value = text(element, *paths)
    if value is None:
        return None
    if found := re.match(r"P?(-?[0-9]{1,20})", value):
        return int(found[1])
    raise Declined(value)


def choice(element: Element, meanings: Mapping[str, Meaning], *paths: str) -> Meaning | None:
    """What the value means, by a table whose keys are in lower case."""
    value = text(element, *paths)
    if value is None:
        return None
    word = value.lower().replace("_", " ")
    if word not in meanings:
        raise Declined(value)
    return meanings[word]


def flag(element: Element, *paths: str) -> bool | None:
    """Yes or No, Enabled or Disabled, Active or Not Active."""
    return choice(element, FLAGS, *paths)


def total(counts: list[int | None]) -> int | None:
    """The sum of the counts that are known. None if none is."""
    known = [count for count in counts if count is not None]
    if not known:
        return None
    return sum(known)
