"""The version, apart from `gpuvalidate/__init__.py` so that any module can import it without a cycle."""

__version__ = "0.1.0"
