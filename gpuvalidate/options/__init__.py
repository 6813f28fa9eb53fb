"""One way to give options to every command.

A command passes its table from table.py to `Parser.add_options`, and reads the values with `Sources.read`.
"""

from gpuvalidate.options.machine import verify_inputs
from gpuvalidate.options.parser import Parser
from gpuvalidate.options.sources import Sources, parse_value
from gpuvalidate.options.table import OPTIONS

__all__ = ["OPTIONS", "Parser", "Sources", "parse_value", "verify_inputs"]
