"""Hold the imports to the layers in pyproject.toml, and refuse any cycle between modules."""

import graphlib
import os
import shutil
import sys
import tempfile
from pathlib import Path

import grimp
from importlinter.cli import lint_imports

PROJECT = Path(__file__).resolve().parent.parent


def lay_out_as_installed(directory: Path) -> None:
    """import-linter reads directories, and only an installation has the plugins and suites inside the package."""
    package = shutil.copytree(PROJECT / "gpuvalidate", directory / "gpuvalidate")
    for name in ("plugins", "suites"):
        shutil.copytree(PROJECT / name, package / name)


def find_cycle() -> list[str]:
    graph = grimp.build_graph("gpuvalidate", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    try:
        graphlib.TopologicalSorter(imports).prepare()
    except graphlib.CycleError as error:
        return list(reversed(error.args[1]))
    return []


def main() -> int:
    with tempfile.TemporaryDirectory() as directory:
        lay_out_as_installed(Path(directory))
        os.chdir(directory)
        sys.path.insert(0, directory)
        status = lint_imports(str(PROJECT / "pyproject.toml"), no_cache=True, no_logo=True)
        if cycle := find_cycle():
            print(f"An import cycle: {' -> '.join(cycle)}")
            return 1
        return status


if __name__ == "__main__":
    sys.exit(main())
