"""GPU generations: which drivers and CUDA releases serve each. An id that is not here is simply unknown."""

from typing import Literal, NamedTuple

FIRST_OPEN_BRANCH = 515
RECOMMENDED_BRANCH = 580  # has long-term support, and serves Maxwell to Blackwell


class Generation(NamedTuple):
    name: str
    capability: tuple[int, int]  # its lowest compute capability
    first_branch: int
    last_branch: int | None
    first_cuda: tuple[int, int]
    last_cuda: int | None  # a major version
    module: Literal["proprietary", "either", "open"]
    ids: tuple[tuple[int, int], ...]  # PCI device ids, ends included: a hint, and only for a device of GPU class

    def served_by(self, branch: int) -> bool:
        """Tell whether this driver branch serves the generation. It may still predate one of its models."""
        return self.first_branch <= branch <= (self.last_branch or branch)

    def works_with(self, branch: int, open_module: bool) -> bool:
        """Tell whether this branch's open or proprietary module can drive the generation."""
        if open_module:
            return self.served_by(branch) and self.module != "proprietary" and branch >= FIRST_OPEN_BRANCH
        return self.served_by(branch) and self.module != "open"


GENERATIONS = (
    Generation("Kepler", (3, 0), 304, 470, (5, 0), 11, "proprietary",
               ((0x0FA0, 0x103F), (0x1180, 0x11FF), (0x1280, 0x130B))),
    Generation("Maxwell", (5, 0), 340, 580, (6, 5), 12, "proprietary",
               ((0x1340, 0x1436), (0x1613, 0x1676), (0x174D, 0x17FD))),
    Generation("Pascal", (6, 0), 361, 580, (8, 0), 12, "proprietary",
               ((0x15C2, 0x15FF), (0x1725, 0x172F), (0x1B00, 0x1D56))),
    Generation("Volta", (7, 0), 384, 580, (9, 0), 12, "proprietary",
               ((0x1D81, 0x1DF6),)),
    Generation("Turing", (7, 5), 410, None, (10, 0), None, "either",
               ((0x1E02, 0x1FF9), (0x2182, 0x21D1))),
    Generation("Ampere", (8, 0), 450, None, (11, 0), None, "either",
               ((0x2080, 0x20FF), (0x2200, 0x223F), (0x2414, 0x25FB))),
    Generation("Ada", (8, 9), 520, None, (11, 8), None, "either",
               ((0x2681, 0x28F8),)),
    Generation("Hopper", (9, 0), 520, None, (11, 8), None, "either",
               ((0x2302, 0x23F0),)),
    Generation("Blackwell", (10, 0), 570, None, (12, 8), None, "open",
               ((0x2900, 0x2F58), (0x3180, 0x3340))),
)  # fmt: skip
HIGHEST_KNOWN_ID = max(high for generation in GENERATIONS for _, high in generation.ids)


def generation_of(device_id: int) -> Generation | None:
    """Return the generation of the GPU with this PCI device id."""
    for generation in GENERATIONS:
        if any(low <= device_id <= high for low, high in generation.ids):
            return generation
    return None


def generation_with(capability: tuple[int, int]) -> Generation | None:
    """Return the generation with this compute capability. One past Blackwell's 12.x is unknown."""
    known = [generation for generation in GENERATIONS if generation.capability <= capability < (13, 0)]
    return max(known, key=lambda generation: generation.capability, default=None)
