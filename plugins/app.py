"""The application's own Python packages fit these GPUs and this driver, and it was started with what it needs.

It judges the environment of --python. Otherwise it judges the Python of each --pid and --container-root or, without
those, that of our own container or the activated venv or conda environment. It searches no disk, and it skips where
there is no GPU software. In a --container-root, it tries the Python on the image's PATH, then the usual places such as
/opt/venv, /opt/conda and /usr, and takes the first with GPU software.

PyTorch, JAX, TensorFlow and CuPy are frameworks. What one of them cannot work without fails. Any other package with
libraries for the GPU is an extension, and only warns, since it may never be imported. Of an extension's libraries whose
paths differ only in numbers, such as one for each CUDA version, one that works is enough.

Its findings never taint or drain a node.
"""

from gpuvalidate import Validator

validator = Validator(suite="gpuvalidate.suites.app", for_slurm=False)
pytest_plugins = [
    "gpuvalidate.suites.driver.nvml_fixtures",
    "gpuvalidate.suites.cuda.fixtures",
    "gpuvalidate.suites.app.fixtures",
]
