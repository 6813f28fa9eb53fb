"""Which packages installed a library that is at fault, and which one the application asks for."""

import posixpath
import re
from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING

from msgspec.structs import replace

from gpuvalidate.node.apps.distributions import Distribution, Installed, normalized
from gpuvalidate.node.apps.model import Overwritten, Trouble

if TYPE_CHECKING:
    from packaging.requirements import Requirement

# The libraries whose wheel is not named after them.
WHEEL_WORDS = {"cudart": "runtime", "cublaslt": "cublas"}


class Blame:
    def __init__(self, installed: Installed, names: list[str], extras: set[str]) -> None:
        """`names` are the packages whose requirements count, with these extras."""
        self._installed, self._names, self._extras = installed, names, extras

    @cached_property
    def _required(self) -> dict[str, "Requirement"]:
        return self._installed.required_by(self._names, self._extras)

    def with_packages(self, trouble: Trouble) -> Trouble:
        """Return the trouble with the packages that it concerns."""
        owners = self._owners(trouble)
        required = ""
        if len(owners) > 1:
            required = self._wanted_among(owners)
        elif requirement := self._requirement_for(trouble.name, owners):
            required = self._if_unmet(requirement)
        return replace(trouble, owners=tuple(each.pin for each in owners), required=required)

    def _owners(self, trouble: Trouble) -> list[Distribution]:
        if not trouble.file:  # a package may have lost it
            paths = self._installed.by_file_name.get(trouble.name, [])
            return [owner for path in paths[:1] for owner in self._installed.owners[path]]
        entry = self._installed.root.stat(trouble.file)
        return self._installed.owners.get(entry.path if entry else trouble.file, [])

    def _requirement_for(self, library: str, owners: list[Distribution]) -> "Requirement | None":
        """Return the requirement that should bring the library: nvidia-cudnn-cu13 for libcudnn_ops.so.9."""
        if owners and owners[0].name in self._required:
            return self._required[owners[0].name]
        word = re.split(r"[._-]", library.removeprefix("lib"))[0].lower()
        word = WHEEL_WORDS.get(word, word)
        names = [name for name in self._required if name.startswith("nvidia-") and word in name.split("-")]
        return self._required[names[0]] if names else None

    def _if_unmet(self, requirement: "Requirement") -> str:
        present = self._installed.by_name.get(normalized(requirement.name))
        try:
            is_met = bool(present and requirement.specifier.contains(present.version, prereleases=True))
        except ValueError:
            is_met = False
        return "" if is_met else f"{requirement.name}{requirement.specifier}"

    def _wanted_among(self, owners: list[Distribution]) -> str:
        wanted = [each for each in owners if each.name in self._required]
        return wanted[0].pin if len(wanted) == 1 else ""

    def overwritten(self, gpu_packages: set[str]) -> Iterator[Overwritten]:
        """Yield one entry for each set of packages that share a GPU library, unless their copies are the same."""
        seen = set()
        for path, owners in self._installed.owners.items():
            if len(owners) == 1 or (pins := tuple(each.pin for each in owners)) in seen:
                continue
            records = [each.libraries[path] for each in owners]
            are_the_same = len(set(records)) == 1 and records[0].digest
            concerns_the_gpu = "/nvidia/" in path or any(each.name in gpu_packages for each in owners)
            if are_the_same or not concerns_the_gpu:
                continue
            seen.add(pins)
            entry = self._installed.root.stat(path)
            winners = [each.pin for each in owners if entry and each.libraries[path].size == entry.size]
            yield Overwritten(
                file=self._installed.root.show(posixpath.normpath(path)),
                owners=pins,
                winner=winners[0] if len(winners) == 1 else "",
                required=self._wanted_among(owners),
            )
