"""Write a site's validator, and read how its checks ended."""

import textwrap

IMPORTS = "import os, time\nimport pytest\nfrom gpuvalidate import *\n"


def validator_directory(tmp_path, name="acme", **modules):
    """Write each module, with the usual imports, into a new directory. Return the arguments that load it."""
    directory = tmp_path / name
    directory.mkdir()
    for module, text in modules.items():
        (directory / f"{module}.py").write_text(IMPORTS + textwrap.dedent(text))
    return ["--check-dirs", directory]


def statuses(outcome):
    """Return the status of each check that was selected, by its id."""
    return {check["id"]: check["status"] for check in outcome.report["checks"] if check["reason"] != "not selected"}
