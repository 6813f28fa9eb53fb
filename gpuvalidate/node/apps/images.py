"""What an unpacked image still knows of the variables that its programs get."""

import posixpath
import re

import msgspec

from gpuvalidate.node.access.facts import Facts
from gpuvalidate.node.access.optional import if_known
from gpuvalidate.node.access.root import Root

# Where enroot and Apptainer write them. `docker export` keeps none.
SHELL_FILES = ("/etc/environment", "/.singularity.d/env/10-docker2singularity.sh")
ASSIGNMENT = re.compile(r"""^(?:export )?(\w+)=(?:"\$\{\w+:-)?["']?([^"'$\n]*)["']?(?:\}")?$""", re.MULTILINE)


class _Bundle(msgspec.Struct):
    """The parts of an OCI bundle's config.json that we read."""

    root: dict[str, object]
    process: dict[str, object]


def image_variables(root: Root) -> dict[str, str]:
    """Return them all. They may hold secrets, so call this inside a reader."""
    variables: dict[str, str] = {}
    for path in SHELL_FILES:
        variables |= dict(ASSIGNMENT.findall(root.text(path) or ""))
    variables |= _of_the_bundle(root.local("/").rstrip("/"))
    # The engine sets HOME. An image that relies on pip install --user has its directory on PATH, or runs as root.
    homes = re.findall(r"(?<![^:])(/[^:]*)/\.local/bin", variables.get("PATH", ""))
    return {"HOME": [*homes, "/root"][0]} | variables


def _of_the_bundle(directory: str) -> dict[str, str]:
    """Return the variables in the config.json beside this root, as `umoci unpack` writes it."""
    parent, name = posixpath.split(directory)
    try:
        bundle = msgspec.json.decode(_known_text(Root(parent, Facts()), "/config.json") or "", type=_Bundle)
        entries = msgspec.convert(bundle.process.get("env", []), list[str])
    except (msgspec.MsgspecError, RecursionError):
        return {}
    if bundle.root.get("path") not in (name, directory):
        return {}
    return {key: value for key, _, value in (entry.partition("=") for entry in entries)}


_known_text = if_known(otherwise=None)(Root.text)
