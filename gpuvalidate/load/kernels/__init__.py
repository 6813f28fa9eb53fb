"""The load test's kernels. `python -m tests.support.kernels` compiles each .cu file to the .ptx file beside it."""

from importlib import resources


def ptx(name: str) -> bytes:
    """The PTX of one source file, such as "memory"."""
    return resources.files(__package__).joinpath(f"{name}.ptx").read_bytes()
