"""NVIDIA's OCI hook files, which CRI-O and Podman read."""

import contextlib
import shlex
from collections.abc import Sequence

from gpuvalidate.node.access.facts import Malformed
from gpuvalidate.node.access.formats import parse_json
from gpuvalidate.node.access.root import Root
from gpuvalidate.node.engines.engine import HOOK_ENTRY, Engine, Runtime, Unused, setting

HOOK_FOLDERS = ("/usr/share/containers/oci/hooks.d", "/etc/containers/oci/hooks.d", "/run/containers/oci/hooks.d")


def add_hooks(root: Root, engine: Engine, hooks_dir: Sequence[str]) -> None:
    """Add the hooks that the engine reads. Without `hooks_dir` each usual directory counts, as builds differ."""
    read = [folder.rstrip("/") for folder in hooks_dir] or HOOK_FOLDERS
    for folder in dict.fromkeys([*read, *HOOK_FOLDERS]):
        for path in root.glob(f"{folder}/*nvidia*.json"):
            if folder in read:
                engine.hooks.append(_hook(root, path))
            else:
                remedy = f'Add "{folder}" to hooks_dir in {shlex.quote(engine.config)}'
                engine.unused.append(Unused(path, "its directory is not in hooks_dir", remedy))


def _hook(root: Root, path: str) -> Runtime:
    """Return a hook file as a Runtime, with a flaw if it names no program."""
    with contextlib.suppress(Malformed):
        content = parse_json(root.text(path) or "", path)
        if program := setting(content, "hook/path", "") or setting(content, "hook", ""):
            return Runtime(HOOK_ENTRY, program, path)
    return Runtime(HOOK_ENTRY, "", path, flaw="is not a valid hook file")
