"""Real parts that the app validator is held to. `python -m tests.support.app_parts` fetches them, once: 6 GB."""

import subprocess
import sys

import pytest

from tests.support.cache import CACHE, cached

VENVS = {
    "torch-2.14": ["torch==2.14.1", "torchvision==0.29.1", "bitsandbytes==0.51.0"],
    "cusparse-12.4": ["--no-deps", "nvidia-cusparse-cu12==12.3.1.170", "nvidia-nvjitlink-cu12==12.4.127"],
    "nvjitlink-12.1": ["nvidia-nvjitlink-cu12==12.1.105"],
    "cuobjdump": ["nvidia-cuda-cuobjdump"],
}


def part(name):
    path = CACHE / "parts" / name
    if not path.exists():
        pytest.skip(f"{name} is not fetched: run python -m tests.support.app_parts")
    return path


def packages_of(venv):
    return next(venv.glob("lib/python*/site-packages"))


def make_venv(path, requirements):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", path], check=True)
    pip = [sys.executable, "-m", "pip", "--python", path / "bin/python"]
    subprocess.run([*pip, "install", "-q", "--no-compile", "--no-cache-dir", *requirements], check=True)


def make_conda(path, requirements):
    subprocess.run(["micromamba", "create", "-yq", "-c", "conda-forge", "-p", path, *requirements], check=True)


if __name__ == "__main__":
    for name, wanted in VENVS.items():
        print(cached(f"parts/{name}", lambda path, wanted=wanted: make_venv(path, wanted)), flush=True)
    print(cached("parts/cuda-compat", lambda path: make_conda(path, ["--no-deps", "cuda-compat-impl=575.57.08"])))
