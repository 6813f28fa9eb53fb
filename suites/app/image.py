"""What an image asks of the driver, and the driver library that it brings."""

import operator
import posixpath
import re
import shlex

from gpuvalidate import Caution, Code, Examined, Fault, Findings, NotApplicable, Root, Settings, check
from gpuvalidate.arguments import Lazy
from gpuvalidate.node.access.optional import if_known
from gpuvalidate.node.apps.model import Application, Compat
from gpuvalidate.node.driver.cuda_releases import dotted, oldest_that_runs
from gpuvalidate.node.engines.injection import find_injection
from gpuvalidate.node.system.machine import version_key
from gpuvalidate.text import shortened

from .builds import or_a_newer_driver
from .fit import supported, why_compat_cannot_work
from .fixtures import Hardware, require_whole

UNMET = Code(
    "app.requirement-unmet",
    "The node does not meet an image's NVIDIA_REQUIRE_CUDA. The toolkit's legacy mode refuses to start such an image,"
    " and its CDI modes do not look.",
    action="reconfigure",
    rule="It fails if the image has not started and an engine of the node is known to use the legacy mode. It also"
    " fails if the driver lacks that major version of CUDA, and no framework brings a CUDA of its own. Otherwise it"
    " warns. A brand counts as met if it is of the GPU's class: GeForce and TITAN, or any other.",
    kind="application",
)
COMPAT_WINS = Code(
    "app.compat-wins",
    "An image puts its cuda-compat library before the driver's, and that library cannot work on this node. That is CUDA"
    " error 803 or 804. In a container that runs, this is driver.compat-wins.",
    action="reconfigure",
    rule="It fails if LD_LIBRARY_PATH leads to it. Through ld.so.conf it warns, since the toolkit may put the driver's"
    " directory first.",
    kind="application",
)

CONDITION = re.compile(r"(\w+)(!=|<=|>=|=|<|>)(.+)")
COMPARISONS = {
    "=": operator.eq, "!=": operator.ne, "<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge,
}  # fmt: skip
CONSUMER_BRANDS = ("geforce", "geforcertx", "titan", "titanrtx")


@check(required=False)
def requirement(node: Root, settings: Settings, applications: list[Application], hardware: Lazy[Hardware]) -> Findings:
    """The node meets the image's NVIDIA_REQUIRE_CUDA.

    An unpacked image has it in the config.json of its OCI bundle, or where enroot or Apptainer keep its variables.
    """
    asking = [app for app in applications if app.requirement]
    if not asking:
        raise NotApplicable("no image sets NVIDIA_REQUIRE_CUDA")
    for app in asking:
        if not is_met(app.requirement, hardware()) and not _a_framework_is_too_new(app, hardware()):
            yield _unmet(node, settings, app, hardware())
        yield Examined(app.path)
    require_whole([], [hardware().unknown])


def is_met(requirement: str, hardware: Hardware) -> bool:
    """Spaces stand for `or`, and commas for `and`. What we cannot judge counts as met."""
    terms = [term.split(",") for term in requirement.split()]
    return not terms or any(all(_holds(condition, hardware) for condition in term) for term in terms)


def _holds(condition: str, hardware: Hardware) -> bool:
    if not (found := CONDITION.fullmatch(condition.lower())):
        return True
    name, sign, wanted = found.groups()
    if name == "brand":
        return sign != "=" or (wanted in CONSUMER_BRANDS) == hardware.is_consumer
    values: dict[str, list[tuple[int, ...]]] = {
        "cuda": [hardware.cuda or ()],
        "driver": [version_key(hardware.driver)],
        "arch": [divmod(gpu, 10) for gpu in hardware.models.values()],
    }
    return all(COMPARISONS[sign](_padded(each), _padded(version_key(wanted))) for each in values.get(name, []) if each)


def _padded(version: tuple[int, ...]) -> tuple[int, ...]:
    return (*version, 0, 0, 0)[:3]


def _a_framework_is_too_new(app: Application, hardware: Hardware) -> bool:
    """app.driver-too-old then says more, and its fix is the same."""
    has = supported(app, hardware).cuda
    return any(has and package.cuda and oldest_that_runs(package.cuda) > has for package in app.frameworks)


def _unmet(node: Root, settings: Settings, app: Application, hardware: Hardware) -> Fault:
    asked = version_key("".join(re.findall(r"cuda>=([\d.]+)", app.requirement)[:1]))[:2]
    has = supported(app, hardware)
    best = has.if_enabled or has.cuda
    evidence = [f"NVIDIA_REQUIRE_CUDA={shortened(app.requirement, 120)}"]
    evidence.append(hardware.in_words)
    is_refused = app.state != "running" and settings.scope == "node" and _toolkit_enforces(node)
    if is_refused:
        evidence.append("the node's toolkit is in legacy mode, which says: unsatisfied condition")
    lacks_the_major = bool(asked and best and oldest_that_runs(asked) > best)
    fails = is_refused or (lacks_the_major and not any(package.for_cuda for package in app.frameworks))
    summary = f"The node does not meet the NVIDIA_REQUIRE_CUDA of the image in {app.root or app.path}"
    fix = f"Rebuild the image on a base for CUDA {dotted(hardware.cuda or ())} or older"
    kind = Fault if fails else Caution
    return kind(summary, evidence, fix + or_a_newer_driver(asked, hardware), code=UNMET, subject=app.path)


@if_known(otherwise=False)
def _toolkit_enforces(node: Root) -> bool:
    return bool(find_injection(node).using("legacy"))


@check(required=False)
def compat(applications: list[Application], hardware: Lazy[Hardware]) -> Findings:
    """An image that is judged against a file does not load a cuda-compat library that cannot work on that node."""
    loading = [(app, app.compat) for app in applications if app.named and app.state != "running" and app.compat]
    loading = [(app, library) for app, library in loading if library.via and app.state != "prepared"]
    if not loading:
        raise NotApplicable("no image that loads a cuda-compat library")
    for app, library in loading:
        yield Examined(app.path)
        if reason := why_compat_cannot_work(app, hardware()):
            yield _compat_wins(app, library, reason)


def _compat_wins(app: Application, library: Compat, reason: str) -> Fault:
    kind: type[Fault] = Caution
    setting = "/etc/ld.so.conf.d"
    if library.via == "LD_LIBRARY_PATH":
        kind, setting = Fault, library.via
    folder = shlex.quote(posixpath.dirname(library.path).removeprefix(app.root))
    return kind(
        f"The image loads its cuda-compat library {library.version}, which {reason}",
        evidence=[f"{library.path} (found through {library.via})"],
        fix=f"Take {folder} out of the image's {setting}. The toolkit adds it where it works",
        code=COMPAT_WINS,
        subject=app.path,
    )
