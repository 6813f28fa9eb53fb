#!/usr/bin/env python3
"""Give the Helm chart the package's version and table of DaemonSets, and write the plain manifests from the chart.

Run it after each change to either. A test fails until then.
"""

import json
import re
import subprocess
import sys
from pathlib import Path

from msgspec.structs import asdict

from gpuvalidate.gate.kubernetes.needed import NEEDED
from gpuvalidate.version import __version__

HERE = Path(__file__).resolve().parent
HEADER = "# Made from k8s/chart by k8s/render.py. Change it in an overlay or a copy.\n"
EXAMPLE = "example.enabled=true"

# Each file: its template, and the values that it is given.
MANIFESTS = {
    "base/config.yaml": ("config", ""),
    "base/rbac.yaml": ("node-rbac", ""),
    "node-job/job.yaml": ("node-job", "nodeJob.enabled=true"),
    "fleet/rbac.yaml": ("fleet-rbac", "config.load-test=30s"),  # an overlay may add that to the config
    "fleet/job.yaml": ("fleet-job", ""),
    "watch/rbac.yaml": ("watch-rbac", "watch.enabled=true"),
    "watch/daemonset.yaml": ("watch", "watch.enabled=true"),
    "init-container/whole-gpu.yaml": ("example", f"{EXAMPLE},example.name=whole-gpu"),
    "init-container/mig.yaml": ("example", f"{EXAMPLE},example.name=mig,example.resource=nvidia.com/mig-1g.5gb"),
    "init-container/time-sliced.yaml": (
        "example",
        f"{EXAMPLE},example.name=time-sliced,example.resource=nvidia.com/gpu.shared",
    ),
    "init-container/dra.yaml": ("example", f"{EXAMPLE},example.name=dra,example.deviceClass=gpu.nvidia.com"),
    "init-container/app-image.yaml": ("example", f"{EXAMPLE},example.name=app-image,example.inAppImage=true"),
}
ONLY_FOR_HELM = re.compile(r"^# Source: .*\n|^ *annotations:\n(?: *(?:helm\.sh|checksum)/.*\n)+", re.MULTILINE)
VERSION_KEY = re.compile(r"\b(version|appVersion|newTag): [\w.]+")


def with_version() -> dict[Path, str]:
    """Return the files that are written by hand but for the version."""
    paths = [HERE / "chart/Chart.yaml", HERE / "kustomization.yaml"]
    return {path: VERSION_KEY.sub(rf"\1: {__version__}", path.read_text()) for path in paths}


def table_of_daemon_sets() -> dict[Path, str]:
    lines = [
        "{{- /* Made from gpuvalidate/gate/kubernetes/needed.py by k8s/render.py. */ -}}",
        '{{- define "gpuvalidate.needed" -}}',
        *(f"- {json.dumps(asdict(row))}" for row in NEEDED),
        "{{- end }}",
    ]
    return {HERE / "chart/templates/_needed.tpl": "\n".join(lines) + "\n"}


def render(helm: str = "helm") -> dict[Path, str]:
    files = {}
    for name, (template, values) in MANIFESTS.items():
        command = [helm, "template", "gpuvalidate", str(HERE / "chart"), "--namespace=gpuvalidate", f"--set={values}"]
        command.append(f"--show-only=templates/{template}.yaml")
        text = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
        text = re.sub(r"\n+", "\n", ONLY_FOR_HELM.sub("", text))
        files[HERE / name] = HEADER + text.removeprefix("---\n")
    return files


def write(files: dict[Path, str]) -> None:
    for path, text in files.items():
        path.write_text(text)


if __name__ == "__main__":
    write(with_version() | table_of_daemon_sets())
    write(render(*sys.argv[1:2]))
