"""Moved to gpuvalidate.api.option."""

from gpuvalidate.api.option import field_of as field_of
