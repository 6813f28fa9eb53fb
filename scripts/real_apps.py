"""Try the app validator on more real environments than CI has: python scripts/real_apps.py DIRECTORY [NAME...]

Each is installed into DIRECTORY once, and takes 3 to 9 GB. Against a simulated A100 with driver 580, it must draw no
finding. Each framework that can also runs the trial's arithmetic on the CPU. It exits 0 if all went well.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from gpuvalidate.node.apps import trial_program
from tests.support.app_parts import make_conda, make_venv
from tests.support.command import validate
from tests.support.node import A100, Node

# How each is made, its packages, and the trial's framework on the CPU.
ENVIRONMENTS = {
    "torch13": (make_venv, ["torch==2.14.1", "torchvision==0.29.1", "bitsandbytes"], "Torch('cpu')"),
    "torch12": (make_venv, ["torch==2.5.1", "torchvision==0.20.1", "bitsandbytes"], "Torch('cpu')"),
    "jax": (make_venv, ["jax[cuda12]"], "Jax('cpu')"),
    "tf": (make_venv, ["tensorflow[and-cuda]"], "TensorFlow('CPU')"),
    "cupy": (make_venv, ["cupy-cuda12x[ctk]"], None),
    "vllm": (make_venv, ["vllm"], "Torch('cpu')"),
    "conda": (make_conda, ["pytorch=*=cuda12*", "cupy"], "Torch('cpu')"),
}


def computes(path: Path, framework: str) -> bool:
    program = Path(trial_program.__file__).read_text().replace("__main__", "elsewhere")
    command = [path / "bin/python", "-B", "-c", f"{program}\nsys.exit(compute({framework}) or 0)"]
    return not subprocess.run(command, env={"JAX_PLATFORMS": "cpu"}, stdout=subprocess.DEVNULL).returncode


def main(directory: str, *names: str) -> int:
    os.environ["CONDA_OVERRIDE_CUDA"] = "12.9"  # or conda takes only builds for the CPU
    failed = False
    with tempfile.TemporaryDirectory() as work:
        node = Node(Path(work, "host")).healthy(model=A100, version="580.95.05")
        for name in names or ENVIRONMENTS:
            make, packages, framework = ENVIRONMENTS[name]
            path = Path(directory, name).absolute()
            if not path.exists():
                make(path, packages)
            outcome = validate(node, "--only=app", "-m", "not workload", "--python", path, installed=True)
            silent = not (
                outcome.status or outcome.warnings or any(each["unchecked"] for each in outcome.report["checks"])
            )
            if silent and (not framework or computes(path, framework)):
                print(f"ok    {name}: {outcome.report['inventory']['applications'][str(path)]}", flush=True)
            else:
                print(f"FAIL  {name}: {outcome}", flush=True)
                failed = True
    return int(failed)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if sys.argv[1:] else __doc__)
