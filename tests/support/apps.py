"""Python environments as pip leaves them, with real ELF files that stand in for the frameworks' libraries."""

import hashlib
import posixpath
import struct
import sys
from pathlib import Path

from tests.support import elf
from tests.support.tree import Tree

CUDA_12 = (50, 60, 70, 75, 80, 86, 90)
CUDA_13 = (75, 80, 86, 90, 100, 120)
FLAGS = {"a": 0x100000, "f": 0x200000}
BUILDS = """
PYTORCH_RELEASES_CODE_CC: dict[str, dict[str, set[int]]] = {
    "12.6": {
        "x86_64": {50, 60, 70, 75, 80, 86, 90},
        "aarch64": {50, 60, 70, 75, 80, 86, 90},
    },
    "13.0": {
        "x86_64": {75, 80, 86, 90, 100, 120},
        "aarch64": {75, 80, 86, 90, 100, 120},
    },
}
"""
NCCL = "nvidia/nccl/lib/libnccl.so.2"
OLD_NCCL = "int ncclGetVersion(void) { return 22105; }"
NEW_NCCL = f"{OLD_NCCL} int ncclCommResume(void) {{ return 0; }} char room[9000] = {{1}};"
CUDNN_PARTS = ("libcudnn_graph.so.9", "libcudnn_ops.so.9", "libcudnn_cnn.so.9")


def container(*forms):
    """The bytes of one compiled file. A form is 90, "90a", or PTX such as (80, 8, 7)."""
    entries = b""
    for form in forms:
        kind, major, minor, flags = 2, 1, 7, 0
        if isinstance(form, tuple):
            kind, (form, major, minor) = 1, form
        if isinstance(form, str):
            form, flags = int(form[:-1]), FLAGS[form[-1]]
        entries += struct.pack("<H2xIQ8xHHI8xQ16x", kind, 64, 8, minor, major, form, flags) + bytes(8)
    return struct.pack("<IHHQ", 0xBA55ED50, 1, 16, len(entries)) + entries


def gpu_code(*containers):
    """C for a library's section of GPU code."""
    data = ",".join(map(str, b"".join(containers)))
    return f'__attribute__((section(".nv_fatbin"), used, aligned(8))) const char code[] = {{{data}}};'


def kernels(*forms):
    return gpu_code(container(*forms))


def calling(*symbols):
    """C that needs these functions."""
    return "".join(f"int {name}(void); int call_{name}(void) {{ return {name}(); }}" for name in symbols)


class Venv:
    """An environment in a tree. Its interpreter is a stand-in, which exits at once."""

    def __init__(self, tree, prefix="/opt/venv", release="python3.12"):
        self.tree, self.prefix = tree, prefix
        self.site = f"{prefix}/lib/{release}/site-packages"
        self.major = 12
        tree.mkdir(self.site)

    @classmethod
    def within(cls, tree, prefix="/opt/venv"):
        venv = cls(tree, prefix)
        tree.program("/usr/bin/python3.12")
        tree.link(f"{prefix}/bin/python", "/usr/bin/python3.12")
        tree.write(f"{prefix}/pyvenv.cfg", "home = /usr/bin\ninclude-system-site-packages = false\n")
        return venv

    @classmethod
    def real(cls, directory):
        """An environment on this machine, with the interpreter that runs the tests."""
        tree, python = Tree(directory), Path(sys.executable).resolve()
        venv = cls(tree, "", "python{}.{}".format(*sys.version_info))
        tree.link("/bin/python", str(python))
        tree.write("/pyvenv.cfg", f"home = {python.parent}\n")
        return venv

    @property
    def local(self):
        return self.tree / self.prefix

    def path(self, inner):
        return f"{self.site}/{inner}"

    def wheel(self, name, version, files, requires=(), extras=()):
        """Install a package. A file is text, or the path of a built library."""
        info = self.path(f"{name.replace('-', '_')}-{version}.dist-info")
        record = ""
        for inner, content in files.items():
            data = content.encode() if isinstance(content, str) else content.read_bytes()
            self.tree.write(self.path(inner), data)
            record += f"{inner},sha256={hashlib.sha256(data).hexdigest()},{len(data)}\r\n"
        fields = [f"Name: {name}", f"Version: {version}", *(f"Requires-Dist: {each}" for each in requires)]
        fields += [f"Provides-Extra: {each}" for each in extras]
        self.tree.write(f"{info}/METADATA", "\n".join(fields) + "\n\nRequires-Dist: only-in-the-readme\n")
        self.tree.write(f"{info}/RECORD", record)
        return self

    def nvidia(self, word, soname, source="", version="1.0", **linking):
        """One of NVIDIA's wheels. Gives its requirement."""
        name = f"nvidia-{word}-cu{self.major}"
        folder = word.replace("-", "_")
        self.wheel(name, version, {f"nvidia/{folder}/lib/{soname}": elf.library(soname, source, **linking)})
        return f"{name}=={version}"

    def cudnn(self, forms=CUDA_12 + CUDA_13, version="9.1"):
        files = {name: elf.library(name, kernels(*forms)) for name in CUDNN_PARTS}
        files["libcudnn.so.9"] = elf.library("libcudnn.so.9", f'char parts[] = "{CUDNN_PARTS}";', runpath="$ORIGIN")
        name = f"nvidia-cudnn-cu{self.major}"
        self.wheel(name, version, {f"nvidia/cudnn/lib/{soname}": file for soname, file in files.items()})
        return f"{name}=={version}"

    def cuda_wheels(self):
        """Gives their requirements. As in the real one, cuSPARSE's RUNPATH loses to LD_LIBRARY_PATH."""
        link = f"libnvJitLink.so.{self.major}"
        of_cusparse = {"needed": (link,), "runpath": "$ORIGIN/../../nvjitlink/lib"}
        return [
            self.nvidia("cuda-runtime", f"libcudart.so.{self.major}"),
            self.nvidia("cublas", f"libcublas.so.{self.major}", kernels(*CUDA_12, *CUDA_13)),
            self.nvidia("nvjitlink", link, "int __nvJitLinkComplete_12_4(void) { return 0; }"),
            self.nvidia("cusparse", "libcusparse.so.12", calling("__nvJitLinkComplete_12_4"), **of_cusparse),
            self.cudnn(),
        ]

    def torch(self, cuda="12.4", code=None, version="2.5.1", start_up="", builds=""):
        self.major = int(cuda.partition(".")[0])
        requires = [*self.cuda_wheels(), self.nvidia("nccl", "libnccl.so.2", NEW_NCCL, "2.29.7")]
        code = code or kernels(*(CUDA_13 if self.major == 13 else CUDA_12))
        needed = (f"libcudart.so.{self.major}", f"libcublas.so.{self.major}", "libcusparse.so.12", "libcudnn.so.9")
        folders = ("cuda_runtime", "cublas", "cusparse", "cudnn", "nccl")
        library = elf.library(
            "libtorch_cuda.so",
            code + calling("ncclCommResume") + "int torch_function(void) { return 0; }",
            needed=(*needed, "libnccl.so.2"),
            rpath=":".join(f"$ORIGIN/../../nvidia/{folder}/lib" for folder in folders),
        )
        tag = f"cu{cuda.replace('.', '')}"
        files = {
            "torch/__init__.py": start_up,
            "torch/version.py": f"__version__ = '{version}+{tag}'\ncuda: Optional[str] = '{cuda}'\nhip = None\n",
            "torch/cuda/__init__.py": builds,
            "torch/lib/libtorch_cuda.so": library,
        }
        return self.wheel("torch", version, files, requires)

    def cpu_torch(self, builds=""):
        files = {"torch/version.py": "__version__ = '2.5.1+cpu'\ncuda = None\n", "torch/cuda/__init__.py": builds}
        return self.wheel("torch", "2.5.1+cpu", files)

    def jax(self, major=12, plugin="0.6.0"):
        self.major = major
        requires = [f"{each}; extra == 'with-cuda'" for each in self.cuda_wheels()]
        library = elf.library("", kernels(*(CUDA_13 if major == 13 else CUDA_12)))
        self.wheel("jax", "0.6.0", {}, extras=("cuda", "cuda12", "cuda13"))
        self.wheel("jaxlib", "0.6.0", {"jaxlib/version.py": ""})
        self.wheel(f"jax-cuda{major}-pjrt", plugin, {f"jax_plugins/xla_cuda{major}/xla_cuda_plugin.so": library})
        return self.wheel(f"jax-cuda{major}-plugin", plugin, {}, requires)

    def tensorflow(self, forms=(60, 70, 80, (90, 8, 3))):
        files = {
            "tensorflow/python/platform/build_info.py": "build_info = OrderedDict([('is_cuda_build', True)])",
            "tensorflow/python/_pywrap_tensorflow_internal.so": elf.library("", kernels(*forms)),
        }
        return self.wheel("tensorflow", "2.20.0", files, extras=["and-cuda"])

    def cupy(self, major=12):
        self.major = major
        self.nvidia("cuda-nvrtc", f"libnvrtc.so.{major}")
        files = {
            "cupy/.data/_wheel.json": f'{{"cuda": "{major}.x"}}',
            "cupy/cuda/cub.cpython-312.so": elf.library("", kernels(*CUDA_13)),
        }
        return self.wheel(f"cupy-cuda{major}x", "14.0.0", files)

    def extension(self, name, sources, version="1.0", needed=None, requires=("torch",)):
        """A package with these libraries, each from C text. By default they link to PyTorch."""
        needed = needed or ("libtorch_cuda.so", f"libcudart.so.{self.major}")
        files = {posixpath.join(name, file): elf.library("", text, needed=needed) for file, text in sources.items()}
        return self.wheel(name, version, files, requires)


def compat(tree, version="580.65.06", cuda="13.0", branches=(535, 550, 570), folder="/usr/local/cuda/compat"):
    """A forward-compatible libcuda, with the note that the real one has."""
    note = f'{{\\"format\\":1,\\"CUDA version\\":\\"{cuda}\\",\\"driver\\":{list(branches)}}}'
    source = f'__attribute__((section(".note.cuda.fwd_compatibility"), used)) const char note[] = "{note}";'
    tree.library(f"{folder}/libcuda.so.{version}", "libcuda.so.1", source)


def image(node, name="image"):
    """An unpacked image beside the node: a system without a driver."""
    tree = Tree(node.root.with_name(name))
    tree.system()
    tree.ldconfig()
    return tree


def process_in(node, inner, *argv, pid=5200, interfaces=("lo", "eth0"), shm="65536k", **variables):
    """A process whose root is that container. Gives the arguments."""
    node.process(pid, *(argv or ["/opt/venv/bin/python"]), host=False, environ=variables)
    node.link(f"/proc/{pid}/root", str(inner.root))
    node.write(f"/proc/{pid}/maps", "")
    node.write(f"/proc/{pid}/mountinfo", f"9 8 0:9 / /dev/shm rw - tmpfs shm rw,size={shm}\n")
    rows = "".join(f"{name:>6}: 0 0\n" for name in interfaces)
    node.write(f"/proc/{pid}/net/dev", f"Inter-|   Receive\n face |bytes\n{rows}")
    return ["--pid", pid]
