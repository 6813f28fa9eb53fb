"""Each package's libraries load, and are the ones that it was installed with."""

import posixpath
import shlex
from collections.abc import Iterator

from gpuvalidate import Caution, Code, Examined, Fault, Findings, check
from gpuvalidate.advice.return_codes import PACKAGE
from gpuvalidate.node.apps.model import Application, Overwritten, Package, Trouble
from gpuvalidate.node.driver.cuda_releases import dotted
from gpuvalidate.text import some_of

from .builds import rebuild
from .extensions import alternatives_in, framework_of, is_for_another_cuda
from .fixtures import OPTIONS, require_packages, require_whole

UNLOADABLE = Code(
    "app.library-unloadable",
    "A library that a package needs is missing or damaged, or lacks a symbol. Its import, or its start of CUDA, fails.",
    action="reconfigure",
    rule="Libraries are looked for as the loader would, after those that the framework loads from NVIDIA's wheels by"
    " itself. A cuDNN that is older than the framework asks for fails JAX, and warns otherwise. Its other troubles"
    " warn. With --replay or `merge` outside a container, a system library of this machine that does not fit makes the"
    " run undecided, since the nodes' may differ.",
    kind="application",
)
OVERWRITTEN = Code(
    "app.files-overwritten",
    "Two packages have installed different libraries under one name, such as the NCCL wheels for CUDA 12 and 13.",
    action="reconfigure",
    rule="It fails if a framework does not load with the one that is left, and warns otherwise.",
    kind="application",
)
DISAGREE = Code(
    "app.packages-disagree",
    "JAX's CUDA plugin is of another version than jaxlib, or an extension of PyTorch is for another major version of"
    " CUDA than PyTorch is.",
    action="reconfigure",
    rule="It only warns.",
    kind="application",
)
NO_INTERPRETER = Code(
    "app.interpreter-missing",
    "The environment's python is a link that leads nowhere, as after its Python was upgraded or was not copied along.",
    action="reconfigure",
    rule="It fails if --python names the environment, and warns otherwise. With --replay or `merge` outside a container"
    " it is not raised, since the nodes may have that Python.",
    kind="application",
)
FROM_VARIABLES = ("LD_LIBRARY_PATH", "LD_PRELOAD")


@check(breaks=PACKAGE, reads=[*OPTIONS, "library-path"])
def libraries(applications: list[Application]) -> Findings:
    """Each framework and extension finds its libraries and their symbols, and no package has overwritten another's."""
    require_packages(applications)
    doubts = []
    for app in applications:
        built = [package for package in app.frameworks if package.for_cuda and not package.lacks_cuda]
        found = [each for package in built for each in _judge_framework(app, package)]
        doubts += [_doubt(trouble) for package in built for trouble in package.troubles if _is_ours(app, trouble)]
        if not found and len(built) == len(app.frameworks):  # otherwise they would only repeat their framework's fault
            found += [each for package in app.extensions for each in _judge_extension(app, package)]
        yield from (Examined(app.subject_of(package)) for package in built + app.extensions if not package.unreadable)
        if app.lost_interpreter and app.state != "apart":
            yield _no_interpreter(app)
        yield from found
        yield from _only_overwritten(app, found)
    require_whole(applications, doubts)


def _no_interpreter(app: Application) -> Fault:
    kind = Fault if app.named else Caution
    return kind(
        f"The Python of {app.path} is gone",
        evidence=[f"{app.lost_interpreter}, which leads nowhere"],
        fix=f"{rebuild(app)} with a Python that is installed where it runs",
        code=NO_INTERPRETER,
        subject=app.path,
    )


def _is_ours(app: Application, trouble: Trouble) -> bool:
    """Whether the trouble lies in the system that we run on, while the application will run on another."""
    return app.state == "apart" and not (trouble.owners or trouble.required or trouble.via in FROM_VARIABLES)


def _doubt(trouble: Trouble) -> str:
    return f"on this machine, {trouble.message}. The nodes' system libraries may differ"


def _judge_framework(app: Application, package: Package) -> Iterator[Fault]:
    troubles = [trouble for trouble in package.troubles if not _is_ours(app, trouble)]
    if fatal := [trouble for trouble in troubles if not trouble.optional]:
        yield _unloadable(Fault, app, package, fatal)
    elif troubles:
        yield _unloadable(Caution, app, package, troubles)
    if package.other_versions:
        extra = f"cuda{dotted(package.cuda[:1])}"
        yield Caution(
            f"The parts of {package.title} are of different versions",
            evidence=[f"{app.path} has {', '.join(package.other_versions)}"],
            fix=f"{rebuild(app)} with {shlex.quote(f'{package.name}[{extra}]=={package.version}')}, which pins them",
            code=DISAGREE,
            subject=app.subject_of(package),
        )


def _judge_extension(app: Application, package: Package) -> Iterator[Fault]:
    if (framework := framework_of(app, package)) and is_for_another_cuda(app, package):
        yield Caution(
            f"{package.title} is built for CUDA {dotted(package.cuda)}, and its {framework.name} for"
            f" {dotted(framework.cuda)}",
            evidence=[f"{app.path} has {framework.title}"],
            fix=_built_against(app, package, framework),
            code=DISAGREE,
            subject=app.subject_of(package),
        )
        return
    for group in alternatives_in(package):
        # One that has a library for each release of its framework does without where none fits.
        picks_by_release = len(group) > 1 and any(each.kind == "symbol" for one in group for each in one.troubles)
        if all(library.troubles for library in group) and not picks_by_release:
            yield _unloadable(Caution, app, package, group[-1].troubles)
            return


def _unloadable(kind: type[Fault], app: Application, package: Package, troubles: list[Trouble]) -> Fault:
    first = next((each for each in troubles if len(each.owners) > 1 or each.via in FROM_VARIABLES), troubles[0])
    evidence = list(dict.fromkeys(trouble.message for trouble in [first, *troubles]))
    subject = app.subject_of(package)
    if len(first.owners) > 1 and first.kind != "missing":
        clash = next((each for each in app.overwritten if each.owners == first.owners), None)
        clash = clash or Overwritten(file=first.file, owners=first.owners, required=first.required)
        summary = f"{package.title} does not load: {_who_shares(clash)}"
        if first.kind == "outdated":
            summary = f"{package.title} cannot use cuDNN: {_who_shares(clash)}"
        evidence += _about(clash)
        return kind(summary, evidence=evidence, fix=_keep_one(app, clash), code=OVERWRITTEN, subject=subject)
    if first.via in FROM_VARIABLES:
        evidence.append(f"{first.via} leads the loader to that {first.name}")
    elif first.owners:
        evidence.append(f"{first.name} belongs to {first.owners[0]}")
    if first.required:
        evidence.append(f"{package.name} asks for {first.required}")
    fix = _fix(app, package, first, troubles)
    return kind(_summary(package, first), evidence=evidence, fix=fix, code=UNLOADABLE, subject=subject)


def _summary(package: Package, trouble: Trouble) -> str:
    if trouble.kind == "parts":
        return f"The cuDNN of {package.title} does not get its own {trouble.name}"
    if trouble.kind == "outdated":
        return f"{package.title} cannot use its cuDNN, which is too old"
    if not trouble.name:
        return f"{package.title} does not load: a symbol is undefined"
    reasons = {
        "missing": f"{trouble.name} is missing",
        "damaged": f"{trouble.name} is damaged",
        "version": f"{trouble.name} is too old",
        "symbol": f"{trouble.name} lacks a symbol",
    }
    return f"{package.title} does not load: {reasons[trouble.kind]}"


def _fix(app: Application, package: Package, first: Trouble, troubles: list[Trouble]) -> str:
    if first.via in FROM_VARIABLES:
        entry = {"LD_PRELOAD": first.file, "LD_LIBRARY_PATH": posixpath.dirname(first.file)}[first.via]
        return f"Remove {shlex.quote(entry)} from {first.via}, in the image, the pod's spec or the script that sets it"
    if required := list(dict.fromkeys(trouble.required for trouble in troubles if trouble.required)):
        return f"{rebuild(app)} with {shlex.join(required)}"
    framework = framework_of(app, package)
    if first.owners and first.kind not in ("symbol", "version"):
        return f"{rebuild(app)} with a fresh install of {shlex.quote(first.owners[0])}"
    if framework and first.kind != "version":
        return _built_against(app, package, framework)
    if first.kind == "version" and not first.owners:
        return f"{rebuild(app)} on a system with a newer {first.name}, or with an older build of {package.name}"
    if first.kind == "symbol":
        return f"{rebuild(app)} with a fresh install of {package.name}, and the packages that it asks for"
    names = some_of(list(dict.fromkeys(trouble.name for trouble in troubles)), 4)
    return f"{rebuild(app)} with {names} where the loader looks, or with a build of {package.name} for the CUDA it has"


def _built_against(app: Application, package: Package, framework: Package) -> str:
    build = f"a build of {package.name} for {framework.title}"
    if package.asks_for:
        return f"{rebuild(app)} with {shlex.quote(package.asks_for)}, which {package.name} asks for, or with {build}"
    return f"{rebuild(app)} with {build}"


def _only_overwritten(app: Application, found: list[Fault]) -> Iterator[Fault]:
    """Warn of each clash that none of these findings names."""
    for clash in app.overwritten:
        if not any(each.code is OVERWRITTEN and each.fix == _keep_one(app, clash) for each in found):
            evidence = [clash.file, *_about(clash)]
            yield Caution(
                _who_shares(clash), evidence=evidence, fix=_keep_one(app, clash), code=OVERWRITTEN, subject=app.path
            )


def _who_shares(clash: Overwritten) -> str:
    names = [owner.partition("==")[0] for owner in clash.owners]
    return f"{' and '.join(names)} have overwritten each other's {posixpath.basename(clash.file)}"


def _about(clash: Overwritten) -> list[str]:
    evidence = [f"it is in the records of {' and '.join(clash.owners)}"]
    if clash.winner:
        evidence.append(f"the file now has the size of that of {clash.winner}")
    if clash.required:
        evidence.append(f"the framework asks for {clash.required}")
    return evidence


def _keep_one(app: Application, clash: Overwritten) -> str:
    """Uninstalling one of them removes the shared file, so the other must be installed again."""
    names = [owner.partition("==")[0] for owner in clash.owners]
    if not clash.required:
        return f"{rebuild(app)} with only one of {' and '.join(names)}"
    others = [name for name, owner in zip(names, clash.owners, strict=True) if owner != clash.required]
    uninstall = shlex.join(["pip", "uninstall", "-y", *others])
    install = shlex.join(["pip", "install", "--force-reinstall", "--no-deps", clash.required])
    return f"{rebuild(app)} without {', '.join(others)}, or end its build with: {uninstall} && {install}"
