"""Moved to gpuvalidate.api.values."""

from gpuvalidate.api.values import *  # noqa: F403
