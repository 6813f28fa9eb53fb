"""The one source of the version. The package reads it here, and k8s/render.py copies it to the chart and manifests."""

__version__ = "0.2.0"
