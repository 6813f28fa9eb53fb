"""Which packages installed a library that is at fault, and which one the application asks for."""

import re
from collections.abc import Iterator
from functools import cached_property

from msgspec.structs import replace
from packaging.requirements import Requirement

from gpuvalidate.node.apps.distributions import Distribution, Installed, normalized
from gpuvalidate.node.apps.model import Overwritten, Trouble
from gpuvalidate.node.system.machine import version_key

# The libraries whose wheel is not named after them.
WHEEL_WORDS = {"cudart": "runtime", "cublaslt": "cublas"}


class Blame:
    def __init__(self, installed: Installed, names: list[str], extras: set[str]) -> None:
        """`names` are the packages whose requirements count, with these extras."""
        self._installed, self._names, self._extras = installed, names, extras

    @cached_property
    def _required(self) -> dict[str, Requirement]:
        return self._installed.required_by(self._names, self._extras)

    def with_packages(self, trouble: Trouble) -> Trouble:
        """Return the trouble with the packages that it concerns."""
        owners = self._owners(trouble)
        if len(owners) > 1:
            required = self._wanted_among(owners)
        elif owners and owners[0].name in self._required:
            required = self.unmet(owners[0].name)
        else:
            required = self.unmet(self._wheel_with(trouble.name))
        return replace(trouble, owners=tuple(each.pin for each in owners), required=required)

    def _owners(self, trouble: Trouble) -> list[Distribution]:
        if trouble.file:
            return self._installed.owners.get(self._installed.recorded_path(trouble.file), [])
        lost = self._installed.by_file_name.get(trouble.name, [])[:1]
        return [owner for path in lost for owner in self._installed.owners[path]]

    def _wheel_with(self, library: str) -> str:
        """Return the required package that should bring the library: nvidia-cudnn-cu13 for libcudnn_ops.so.9."""
        word = re.split(r"[._-]", library.removeprefix("lib"))[0].lower()
        word = WHEEL_WORDS.get(word, word)
        return next((name for name in self._required if name.startswith("nvidia-") and word in name.split("-")), "")

    def unmet(self, name: str) -> str:
        """Return the requirement on this package, such as `torch==2.5.1`, if there is one and it is not met."""
        if not (requirement := self._required.get(name)):
            return ""
        present = self._installed.by_name.get(normalized(requirement.name))
        try:
            if present and requirement.specifier.contains(present.version, prereleases=True):
                return ""
        except ValueError:  # not a version
            pass
        return f"{requirement.name}{requirement.specifier}"

    def older_than_required(self, path: str, name: str) -> Distribution | None:
        """Return the wheel that this library is from, if its minor version is below what is asked for."""
        requirement = self._required.get(self._wheel_with(name))
        path = self._installed.recorded_path(path)
        source = self._source_of(path, self._installed.owners.get(path, []))
        if not requirement or not source:
            return None
        lowest = [
            version_key(each.version)[:2] for each in requirement.specifier if each.operator in ("==", ">=", "~=")
        ]
        if version_key(source.version)[:2] < max(lowest, default=()):
            return source
        return None

    def _source_of(self, path: str, owners: list[Distribution]) -> Distribution | None:
        """Return the one of its owners whose file is there now. Of several, only the recorded sizes tell."""
        entry = self._installed.root.stat(path)
        if entry and len(owners) > 1:
            owners = [each for each in owners if each.libraries[path].size == str(entry.size)]
        if len(owners) == 1:
            return owners[0]
        return None

    def _wanted_among(self, owners: list[Distribution]) -> str:
        wanted = [each for each in owners if each.name in self._required]
        if len(wanted) == 1:
            return wanted[0].pin
        return ""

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
            clash = Overwritten(file=self._installed.root.show(path), owners=pins, required=self._wanted_among(owners))
            if source := self._source_of(path, owners):
                clash = replace(clash, winner=source.pin)
            yield clash
