"""One way to give options to every command.

A command passes `table.of(command)` to `Parser.add_options`, and reads the values with `Sources`.
"""

from gpuvalidate.options.machine import verify_inputs
from gpuvalidate.options.parser import Parser
from gpuvalidate.options.sources import Sources

__all__ = ["Parser", "Sources", "verify_inputs"]
