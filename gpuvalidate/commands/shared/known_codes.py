"""Every finding code that is declared on this machine."""

from gpuvalidate.api.findings import Code
from gpuvalidate.api.settings import Settings
from gpuvalidate.fleet.codes import CODES


def known_codes() -> dict[str, Code]:
    """Return the codes by name. It imports pytest, so call it only when it is needed."""
    from gpuvalidate.run.engine.catalog import Catalog

    return Catalog(Settings()).codes | {code.name: code for code in CODES}
