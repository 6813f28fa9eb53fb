"""Each package was built for these GPUs and this driver."""

from collections.abc import Iterator

from gpuvalidate import Caution, Code, Examined, Fault, Findings, Note, check
from gpuvalidate.advice.return_codes import PACKAGE
from gpuvalidate.arguments import Lazy
from gpuvalidate.inventory import Inventory
from gpuvalidate.node.apps.model import Application, Library, Package
from gpuvalidate.node.driver.cuda_releases import dotted, first_release_with, newest_ptx, oldest_that_runs

from .builds import another_build, or_a_newer_driver, rebuild
from .extensions import alternatives_in, is_for_another_cuda
from .fit import FRAMEWORK_SHARE, Misfit, forms_in, misfit, ptx_needed, supported
from .fixtures import OPTIONS, Hardware, require_packages, require_whole

NO_KERNEL = Code(
    "app.no-kernel",
    "A package holds neither machine code nor PTX for this GPU. CUDA then says 'no kernel image is available'.",
    action="reconfigure",
    rule="Machine code serves its major compute capability from its minor one on, and PTX serves any later GPU. A"
    f" framework needs that in {FRAMEWORK_SHARE:.0%} as many of its compiled files as its best-served GPU has, since a"
    " few special kernels do not make it run. The cuBLAS that it gets is judged too, and its cuDNN with a warning. It"
    " only warns if another of the selected GPUs is served.",
    kind="application",
)
TOO_OLD = Code(
    "app.driver-too-old",
    "A package was built for a newer major version of CUDA than the driver supports.",
    action="reconfigure",
    rule="A newer minor version is no fault. A forward-compatible libcuda counts if it is newer than the driver, lists"
    " the driver's branch, and the GPU is no GeForce. The loader must take it, unless this is an image that has not"
    " started: then the toolkit's hook will see to that. It only warns where that may still happen.",
    kind="application",
)
PTX_TOO_NEW = Code(
    "app.ptx-too-new",
    "For this GPU a package has only PTX, of a newer version than the driver compiles. That is CUDA error 222.",
    action="reconfigure",
    kind="application",
)
NOT_FOR_CUDA = Code(
    "app.cpu-only",
    "A framework is a build without CUDA, or is a TensorFlow that finds none of CUDA's libraries.",
    action="reconfigure",
    rule="It fails if --python names the environment, and no other framework there is built for CUDA.",
    kind="application",
)


@check(breaks=PACKAGE, reads=OPTIONS)
def build(applications: list[Application], hardware: Lazy[Hardware]) -> Findings:
    """Each framework and extension is built for CUDA, has kernels for the GPUs, and needs no newer driver."""
    for app in applications:
        yield Note(_in_words(app))
    require_packages(applications)
    judged = [app for app in applications if app.packages]
    yield Inventory(applications={app.path: {each.name: each.version for each in app.packages} for app in judged})
    for app in judged:
        yield from (Examined(app.subject_of(package)) for package in app.packages if not package.unreadable)
        yield from _judge(app, hardware())
    require_whole(applications, [hardware().unknown, *(_without_code(app) for app in judged)])


def _judge(app: Application, hardware: Hardware) -> Findings:
    if app.compat and supported(app, hardware).cuda != hardware.cuda:
        yield Note(f"with cuda-compat {app.compat.version}")
    of_frameworks = [each for package in app.frameworks for each in _judge_framework(app, package, hardware)]
    yield from of_frameworks
    if any(type(each) is Fault for each in of_frameworks):
        return  # its extensions are replaced along with it
    for_the_cpu = {each.module for each in app.frameworks if not each.for_cuda or each.lacks_cuda}
    for package in app.extensions:
        if package.unreadable:
            yield Note(f"{package.name} not judged: {package.unreadable}")
        elif package.uses not in for_the_cpu and not is_for_another_cuda(app, package):
            yield from _judge_extension(app, package, hardware)


def _in_words(app: Application) -> str:
    if not app.packages:
        return f"no application was judged in {app.path}"
    names = [package.title for package in app.frameworks or app.extensions[:3]]
    return f"{' and '.join(names)} in {app.path}"


def _without_code(app: Application) -> str:
    """Return why a framework's kernels are not known, unless a library that does not load explains it."""
    for package in app.frameworks:
        if package.for_cuda and not package.libraries and not package.troubles:
            return f"no GPU code of {package.title} was found in {app.path}"
    return ""


def _judge_framework(app: Application, package: Package, hardware: Hardware) -> Iterator[Fault]:
    if not package.for_cuda or package.lacks_cuda:
        yield _not_for_cuda(app, package, hardware)
        return
    own = [*package.libraries, Library(path=app.path)][0]
    for library, share in ((own, FRAMEWORK_SHARE), (package.cublas, 0), (package.cudnn, 0)):
        if not library:
            continue
        cuda = package.cuda or library.cuda
        misfits = _misfits(library, cuda, share, hardware, supported(app, hardware).cuda)
        if misfits:
            would_help = supported(app, hardware).if_enabled
            is_certain = not would_help or bool(_misfits(library, cuda, share, hardware, would_help))
            fails = is_certain and len(misfits) == len(hardware.models) and library is not package.cudnn
            yield _finding(Fault if fails else Caution, app, package, library, misfits, hardware)
            return


def _judge_extension(app: Application, package: Package, hardware: Hardware) -> Iterator[Fault]:
    """Some of its libraries may be for other GPUs alone, so it lacks kernels only if they all do."""
    driver = supported(app, hardware).cuda
    without_kernels = []
    groups = [[each for each in group if not each.troubles] for group in alternatives_in(package)]
    for group in filter(None, groups):
        misfits = [(each, _misfits(each, each.cuda, 0, hardware, driver)) for each in group]
        if not all(found for _, found in misfits):
            continue
        for library, found in misfits:
            if Misfit.NO_KERNEL not in found.values():
                yield _finding(Caution, app, package, library, found, hardware)
                return
        without_kernels.append(misfits[0])
    if without_kernels and len(without_kernels) >= sum(any(each.kernels for each in group) for group in groups):
        yield _finding(Caution, app, package, *without_kernels[0], hardware)


def _misfits(
    library: Library, cuda: tuple[int, ...], share: float, hardware: Hardware, driver: tuple[int, int] | None
) -> dict[str, Misfit]:
    """Return why the library does not run, for each model on which it does not."""
    found = {model: misfit(library, cuda, gpu, driver, share) for model, gpu in hardware.models.items()}
    return {model: reason for model, reason in found.items() if reason}


def _finding(
    kind: type[Fault],
    app: Application,
    package: Package,
    library: Library,
    misfits: dict[str, Misfit],
    hardware: Hardware,
) -> Fault:
    """Return the finding for the gravest of the misfits."""
    model = min(misfits, key=lambda model: misfits[model].value)
    gpu, cuda = hardware.models[model], _cuda_of(package, library)
    has = supported(app, hardware)
    name, fix = package.title, another_build(app, package, hardware)
    for part, its_library in (("cuBLAS", package.cublas), ("cuDNN", package.cudnn)):
        if library is its_library:
            name, fix = f"The {part} of {name}", f"{rebuild(app)} with a release of {part} that supports sm_{gpu}"
    of_the_driver = hardware.in_words
    if app.compat and has.cuda and has.cuda != hardware.cuda:
        of_the_driver += f", and {app.compat.path} gives {dotted(has.cuda)}"
    holds = f"{library.path} holds {forms_in(library)}"
    if misfits[model] is Misfit.NO_KERNEL:
        summary, code = f"{name} has no kernels for the {model}", NO_KERNEL
        evidence = [holds, f"the {model} has compute capability {dotted(divmod(gpu, 10))}, sm_{gpu}"]
    elif misfits[model] is Misfit.DRIVER_TOO_OLD:
        summary, code = f"{name} is built for CUDA {dotted(cuda)}, which is too new for the driver", TOO_OLD
        evidence = [f"{library.path} needs CUDA {dotted(oldest_that_runs(cuda))} or later", of_the_driver]
        evidence += filter(None, [has.remark])
        fix += or_a_newer_driver(oldest_that_runs(cuda), hardware)
    else:
        assert has.cuda
        ptx = ptx_needed(library, gpu)
        summary, code = f"For the {model}, {name} has only PTX that is too new for the driver", PTX_TOO_NEW
        evidence = [holds, f"{of_the_driver}, which compiles PTX up to {dotted(newest_ptx(has.cuda))}"]
        fix += f", or with one for CUDA {dotted(has.cuda)} or older"
        fix += or_a_newer_driver(first_release_with(ptx), hardware)
    return kind(summary, evidence=evidence, fix=fix, code=code, subject=app.subject_of(package))


def _cuda_of(package: Package, library: Library) -> tuple[int, ...]:
    if package.module:
        return package.cuda or library.cuda
    return library.cuda


def _not_for_cuda(app: Application, package: Package, hardware: Hardware) -> Fault:
    summary = f"{package.title} is built for {package.built_for}"
    evidence = [f"the {package.name} in {app.path} holds no code for NVIDIA's GPUs"]
    if package.lacks_cuda:
        summary = f"{package.title} finds none of CUDA's libraries, so it computes on the CPU"
        evidence = [trouble.message for trouble in package.troubles]
    is_alone = not any(other.for_cuda and not other.lacks_cuda for other in app.frameworks)
    kind = Fault if app.named and is_alone else Caution
    fix = another_build(app, package, hardware)
    return kind(summary, evidence=evidence, fix=fix, code=NOT_FOR_CUDA, subject=app.subject_of(package))
