"""The loader finds the driver's libraries, and no impostor before them."""

import posixpath

from gpuvalidate import MODULE, RUNTIME, Caution, Code, Fault, Findings, Note, Root, check
from gpuvalidate.advice.packages import reinstall_driver
from gpuvalidate.node.access.optional import if_known, if_recorded
from gpuvalidate.node.driver.containers import DriverView
from gpuvalidate.node.driver.layout import LAYOUTS, Driver, Layout
from gpuvalidate.node.driver.libraries import COMPUTE, Libraries
from gpuvalidate.node.engines.discovery import find_engines
from gpuvalidate.node.kernel.loaded import driver_gpus
from gpuvalidate.node.kubernetes.operator_paths import TOOLKIT_HOMES
from gpuvalidate.node.linking.glibc import Interpreter
from gpuvalidate.node.linking.ldcache import cache_damage, cached_library, files_naming_folder
from gpuvalidate.node.system.machine import version_key

from .diagnosis import AffectedLibraries, LibraryDiagnosis, LibraryState, diagnose, examined_roots, libraries_in_state
from .library_fixes import by_hand, ldconfig, link_folder, put_on_the_path, relink, take_off_the_path
from .upgrades import pending_upgrade

CACHED_PLATFORMS = ", ".join(dict.fromkeys(layout.name for layout in LAYOUTS if layout.cached))
LINK_LOST = Code(
    "driver.soname-link-missing",
    "A library's versioned file is there, but not the link by which programs ask for it, such as libcuda.so.1."
    " Mounts carry only the file; ldconfig makes the link.",
    action="reconfigure",
)
OFF_PATH = Code(
    "driver.libraries-off-path",
    "The libraries lie in a directory that this root's loader does not search, such as /usr/lib64 in a Debian image.",
    action="reconfigure",
)
STALE_CACHE = Code(
    "driver.stale-ld-cache",
    "ld.so.cache does not list the driver's libraries. The container toolkit's hook finds them through the cache alone,"
    " and so does the loader outside its default directories. It only warns where neither is the case.",
    action="reconfigure",
    rule="It fails if the loader does not find the libraries without the cache, or if nvidia-container-cli is"
    " in use. That program is in use if it is in /usr/bin, or in a toolkit directory that an engine's"
    " config names. Where the engines' configs are not known, every usual toolkit directory counts. A cache"
    f" that lacks a platform's own driver ({CACHED_PLATFORMS}) only warns.",
)
STUB = Code(
    "driver.stub-wins",
    "The loader finds the CUDA toolkit's link-time stub before the driver's library. CUDA then fails with error 34.",
    action="reconfigure",
)
COMPAT = Code(
    "driver.compat-wins",
    "The loader finds a cuda-compat library that cannot work here: one older than the module (CUDA error 803), or a"
    " newer one on a GeForce card (804).",
    action="reconfigure",
)
SHADOWED = Code(
    "driver.library-shadowed",
    "A library of another driver version, in a directory that is searched earlier, hides the right one.",
    action="reconfigure",
    rule="Debian keeps the driver in nvidia/current, and links to it from the directory above. ldconfig"
    " replaces those links when another version is copied there, so the fix that removes that version also"
    " makes the links again.",
)

NO_FORWARD_COMPATIBILITY = ("GeForce", "TITAN")


@check()
def soname_links(views: list[DriverView]) -> Findings:
    """Each library is linked by its SONAME."""
    yield from examined_roots(views)
    for affected in libraries_in_state(views, LibraryState.LINK_LOST):
        view = affected.view
        evidence = [
            f"{_lost_link(view, library)} is missing, though {file} is there"
            for library, file in zip(affected.libraries, affected.right_paths, strict=True)
        ]
        summary = f"No link named {affected.names} {view.place}"
        fix = by_hand(view, relink(view, affected.libraries, link_folder(affected.libraries[0])))
        yield affected.finding(summary, evidence=evidence, fix=fix, code=LINK_LOST)


def _lost_link(view: DriverView, library: LibraryDiagnosis) -> str:
    """Return the link that should lead the loader to this library and, if it dangles, where it leads."""
    path = f"{link_folder(library)}/{library.soname}"
    return _with_link_target(view, path) or view.root.show(path)


@if_recorded(otherwise=None)
def _with_link_target(view: DriverView, path: str) -> str:
    return view.libraries.with_link_target(path)


@check()
def loader_path(views: list[DriverView]) -> Findings:
    """The libraries lie where the loader looks."""
    yield from examined_roots(views)
    for affected in libraries_in_state(views, LibraryState.OFF_PATH):
        view, folder = affected.view, affected.libraries[0].folder
        summary = f"The loader {view.place} does not search {folder}, which holds {affected.names}"
        searched = f"the loader searches ld.so.cache, then {':'.join(view.libraries.loader.folders())}"
        yield affected.finding(
            summary, evidence=[searched, *affected.right_paths], fix=put_on_the_path(view, folder), code=OFF_PATH
        )


@check()
def ld_cache(node: Root, driver: Driver, views: list[DriverView]) -> Findings:
    """ld.so.cache lists the libraries."""
    yield from examined_roots([view for view in views if view.libraries.loader.system])
    for affected in libraries_in_state(views, LibraryState.NOT_CACHED):
        view = affected.view
        summary = f"ld.so.cache {view.place} lacks {affected.names}"
        evidence = [
            f"{library.soname} is in {view.root.show(library.folder)}, which ld.so.conf names"
            for library in affected.libraries
        ]
        yield affected.finding(summary, evidence=evidence, fix=by_hand(view, ldconfig(view)), code=STALE_CACHE)
    system = driver.loader.system
    if views[0].kind != "node" or not system:
        return
    if uncached := _uncached_libraries(driver, views[0]):
        evidence = _cache_evidence(driver.root, system, uncached)
        if driver.layout:
            yield _layout_not_cached(views[0], driver.layout, evidence)
        else:
            yield _stale_cache(node, views[0], next(iter(uncached)), evidence)


@if_recorded(otherwise={})
def _uncached_libraries(driver: Driver, view: DriverView) -> dict[str, str]:
    """The path of each sound compute library that the cache should give, and does not."""
    if driver.layout and not driver.layout.cached:
        return {}
    ordinary = Libraries(driver.root)  # without a layout's directory on LD_LIBRARY_PATH
    faulty = [library.soname for library in diagnose(view)]  # their own fixes run ldconfig
    uncached = {}
    for name in COMPUTE:
        found = driver.find(name)
        if found and name not in faulty:
            plainly = ordinary.find(name)
            if not plainly or plainly.via != "ld.so.cache":
                uncached[name] = found.path
    return uncached


def _cache_evidence(root: Root, system: Interpreter, uncached: dict[str, str]) -> list[str]:
    """Return what ld.so.cache says, or lacks, for each of these libraries."""
    cache = root.show(system.cache)
    evidence = []
    if damage := cache_damage(root, system.cache, system.machine):
        evidence.append(f"{cache} {damage}")
    for name, path in uncached.items():
        if listed := cached_library(root, system.cache, name, system.machine):
            evidence.append(f"{cache} lists {listed}, which is gone, though {root.show(path)} is there")
        else:
            evidence.append(f"{cache} has no {name}, though {root.show(path)} is there")
    return evidence


def _layout_not_cached(view: DriverView, layout: Layout, evidence: list[str]) -> Caution:
    """Return a warning, not a fault: jobs may have the directory on LD_LIBRARY_PATH, or a patched toolkit."""
    if files_naming_folder(view.root, layout.libraries):
        fix = by_hand(view, ldconfig(view))
    else:
        fix = put_on_the_path(view, layout.libraries)
    return Caution(
        f"ld.so.cache lacks the {layout.name} driver in {layout.libraries}, so programs do not find it by themselves",
        evidence=evidence,
        fix=fix,
        code=STALE_CACHE,
    )


def _stale_cache(node: Root, view: DriverView, soname: str, evidence: list[str]) -> Fault:
    """Return a fault if the toolkit's hook relies on the cache, and otherwise a warning."""
    root = view.root
    kind = Fault if _hook_reads_the_cache(node) else Caution
    return kind(
        f"ld.so.cache is stale: it lacks {soname}, so the toolkit cannot give it to containers",
        evidence=evidence,
        fix=by_hand(view, ldconfig(view)),
        code=STALE_CACHE,
        needs=MODULE if root.is_nested else None,
        breaks=RUNTIME,
        heals=root.is_nested,
    )


def _hook_reads_the_cache(node: Root) -> bool:
    """Whether nvidia-container-cli is in use: from a package, or in a toolkit that an engine runs."""
    return any(_holds_the_cli(node, folder) for folder in ["/usr/bin", *_toolkit_folders_in_use(node)])


@if_recorded(otherwise=False)
def _holds_the_cli(node: Root, folder: str) -> bool:
    return bool(node.stat(f"{folder}/nvidia-container-cli"))


@if_known(otherwise=list(TOOLKIT_HOMES))
def _toolkit_folders_in_use(node: Root) -> list[str]:
    """The directories of the engines' NVIDIA runtimes and hooks. Where those are not known, all the usual ones."""
    engines = find_engines(node)
    if not engines or not all(engine.understood for engine in engines):
        return list(TOOLKIT_HOMES)
    programs = [runtime.program for engine in engines for runtime in engine.nvidia_runtimes + engine.hooks]
    return [posixpath.dirname(program) or "/usr/local/bin" for program in programs]


@check()
def stubs(views: list[DriverView]) -> Findings:
    """No link-time stub is found before the real library."""
    yield from examined_roots(views)
    for affected in libraries_in_state(views, LibraryState.STUB):
        view = affected.view
        summary = f"{affected.libraries[0].soname} {view.place} is a link-time stub, not the driver's library"
        fix = take_off_the_path(view, affected.found)
        if view.kind == "node" and not affected.right_paths:
            fix += f". If the driver's own library is gone too: {reinstall_driver(view.root, view.version)}"
        yield affected.finding(summary, evidence=affected.found_evidence, fix=fix, code=STUB)


@check()
def compat(node: Root, views: list[DriverView]) -> Findings:
    """A cuda-compat library is found first only where it can work."""
    unjudged = []
    for affected in libraries_in_state(views, LibraryState.COMPAT):
        view, first = affected.view, affected.libraries[0]
        if why := _why_compat_cannot_work(node, affected):
            summary = f"The cuda-compat {first.soname} {first.version} {view.place} {why}"
            yield affected.finding(
                summary, evidence=affected.found_evidence, fix=take_off_the_path(view, affected.found), code=COMPAT
            )
        elif not driver_gpus(node):
            yield Note("cuda-compat not judged: the GPU's model is hidden")
            unjudged.append(view)
    yield from examined_roots([view for view in views if view not in unjudged])


def _why_compat_cannot_work(node: Root, affected: AffectedLibraries) -> str | None:
    """The end of a sentence about the library, or None where nothing speaks against it."""
    driver = affected.view.version or ""
    if version_key(affected.libraries[0].version or "") < version_key(driver):
        return f"is older than the driver, {driver}"
    for gpu in driver_gpus(node):
        if any(brand in gpu.model for brand in NO_FORWARD_COMPATIBILITY):
            return f"is newer than the driver, {driver}, which the {gpu.model} does not support"
    return None


@check()
def shadowing(node: Root, driver: Driver, views: list[DriverView]) -> Findings:
    """No other version's library is found before the right one."""
    yield from examined_roots(views)
    for affected in libraries_in_state(views, LibraryState.SHADOWED):
        if upgrade := pending_upgrade(node, driver, affected):
            yield upgrade
            continue
        view, first = affected.view, affected.libraries[0]
        summary = f"{first.soname} of driver {first.version} is found before that of {view.version} {view.place}"
        evidence = affected.found_evidence + [f"it hides {path}" for path in affected.right_paths]
        yield affected.finding(summary, evidence=evidence, fix=take_off_the_path(view, affected.found), code=SHADOWED)
