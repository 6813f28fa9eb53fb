"""Whether a library's GPU code runs on a GPU and its driver."""

from collections import Counter
from enum import Enum, auto
from typing import NamedTuple

from gpuvalidate.node.apps.model import Application, GpuCode, Library
from gpuvalidate.node.driver.cuda_releases import Release, newest_ptx, oldest_that_runs
from gpuvalidate.node.system.machine import version_key

from .fixtures import Hardware

# These take no machine code of their family, and it takes none of theirs. From CUDA 13.2 on, the last two do take it.
JETSONS = (53, 62, 72, 87)
UNITED_JETSONS, UNITED_SINCE = (72, 87), (13, 2)
RENAMED = {101: 110}
# A framework has a few special kernels for more GPUs than it runs on. So this share of its files must serve a GPU.
FRAMEWORK_SHARE = 0.25


class Misfit(Enum):
    """The gravest first."""

    NO_KERNEL = auto()
    DRIVER_TOO_OLD = auto()
    PTX_TOO_NEW = auto()


def runs_on(form: GpuCode, gpu: int, cuda: tuple[int, ...] = ()) -> bool:
    """Whether code of this form, built with this CUDA, is for the GPU. PTX also needs a driver that compiles it."""
    built, gpu = RENAMED.get(form.architecture, form.architecture), RENAMED.get(gpu, gpu)
    if built == gpu or form.suffix == "a":
        return built == gpu
    in_the_family = built // 10 == gpu // 10 and built < gpu
    if form.ptx:
        return in_the_family or (built < gpu and not form.suffix)
    is_united = gpu in UNITED_JETSONS and cuda >= UNITED_SINCE[: len(cuda) or 1]
    return in_the_family and built not in JETSONS and (gpu not in JETSONS or is_united)


def misfit(library: Library, cuda: tuple[int, ...], gpu: int, driver: Release | None, share: float) -> Misfit | None:
    """Return why the library does not run on this GPU, or None. `share` of its files must; 0 means any one."""
    files_by_form = Counter[GpuCode]()
    for kind in library.kernels:
        files_by_form.update(dict.fromkeys(kind.forms, kind.files))
    enough = max(1, share * max(files_by_form.values(), default=0))

    def files_served(forms: list[GpuCode]) -> int:
        return sum(kind.files for kind in library.kernels if any(form in forms for form in kind.forms))

    fitting = [form for form in files_by_form if runs_on(form, gpu, cuda)]
    if library.kernels and files_served(fitting) < enough:
        return Misfit.NO_KERNEL
    if not driver:
        return None
    if cuda and oldest_that_runs(cuda) > driver:
        return Misfit.DRIVER_TOO_OLD
    if library.kernels and files_served([form for form in fitting if form.ptx <= newest_ptx(driver)]) < enough:
        return Misfit.PTX_TOO_NEW
    return None


def ptx_needed(library: Library, gpu: int) -> tuple[int, int]:
    """Return the version of the library's commonest PTX that is for this GPU."""
    versions = [form.ptx for kind in library.kernels for form in kind.forms if form.ptx and runs_on(form, gpu)]
    return versions[0][0], versions[0][1]


def forms_in(library: Library) -> str:
    """Return words such as `sm_75, sm_80, and no PTX`."""
    forms = sorted({form for kind in library.kernels for form in kind.forms}, key=lambda form: (bool(form.ptx), form))
    words = ", ".join(map(str, forms))
    if any(form.ptx for form in forms):
        return words
    return f"{words}, and no PTX"


class Supported(NamedTuple):
    """The newest CUDA release that an application gets."""

    cuda: Release | None
    if_enabled: Release | None = None  # what its forward-compatible library would give, which may yet be put to use
    remark: str = ""  # on that library, where it does not count


def supported(app: Application, hardware: Hardware) -> Supported:
    """Return the driver's release or, where that works and is in use, that of a forward-compatible libcuda."""
    compat = app.compat
    if not compat or not compat.cuda or not hardware.cuda or compat.cuda <= hardware.cuda:
        return Supported(hardware.cuda)
    if reason := why_compat_cannot_work(app, hardware):
        return Supported(hardware.cuda, remark=f"{compat.path} does not help: it {reason}")
    if compat.via or app.state in ("image", "apart"):  # the toolkit's hook enables it as the container starts
        return Supported(compat.cuda)
    remark = f"{compat.path} would help, but the loader does not take it"
    if app.state == "prepared" or compat.by_entry_point:
        return Supported(hardware.cuda, compat.cuda, remark)
    return Supported(hardware.cuda, remark=remark)


def why_compat_cannot_work(app: Application, hardware: Hardware) -> str:
    """Return the end of a sentence about the application's forward-compatible libcuda, or "" if it can."""
    assert app.compat
    ours, drivers = version_key(app.compat.version), version_key(hardware.driver)
    if ours == drivers or not drivers:
        return ""
    if ours < drivers:
        return f"is older than driver {hardware.driver}"
    if hardware.is_consumer:
        return "is only for data-center GPUs"
    if app.compat.branches and drivers[0] not in [*app.compat.branches, ours[0]]:
        return f"works only with the branches {', '.join(map(str, app.compat.branches))}"
    return ""
