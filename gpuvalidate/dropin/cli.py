"""The nvidia-validator command. As the operator expects, it exits 0 when ready and 1 on anything else."""

import logging
import os
import sys
from collections.abc import Callable
from typing import NamedTuple, NoReturn

from msgspec.structs import replace

from gpuvalidate import logs, options, signals
from gpuvalidate.api.option import field_of
from gpuvalidate.cli import guarded, leave
from gpuvalidate.dropin import driver, exporter, modules, sandbox, workloads
from gpuvalidate.dropin.flags import IN_POD, Flags, parse_flags, settings_for, variable_of
from gpuvalidate.dropin.step import NotReady, Step, could_not_look
from gpuvalidate.errors import UsageError, unknown
from gpuvalidate.node.access.facts import Unreadable
from gpuvalidate.node.kernel.gpudirect import DIRECT_MODULES
from gpuvalidate.report.model import Finding, Report
from gpuvalidate.run.engine.catalog import BUILT_IN
from gpuvalidate.run.selection import validator_of
from gpuvalidate.version import __version__
from gpuvalidate.writers.news import describe

log = logging.getLogger(__name__)


class Component(NamedTuple):
    run: Callable[[Step], None]
    required_flags: tuple[str, ...] = ()


COMPONENTS = {
    "driver": Component(driver.driver),
    "toolkit": Component(workloads.toolkit),
    "cuda": Component(workloads.cuda, ("namespace",)),
    "plugin": Component(workloads.plugin, ("node-name", "namespace")),
    **dict.fromkeys(DIRECT_MODULES, Component(modules.extra_module)),
    "mofed": Component(modules.mofed),
    "vfio-pci": Component(sandbox.vfio_pci, ("node-name",)),
    "vgpu-manager": Component(sandbox.vgpu_manager, ("node-name",)),
    "vgpu-devices": Component(sandbox.vgpu_devices, ("node-name",)),
    "cc-manager": Component(sandbox.cc_manager),
    "metrics": Component(exporter.metrics, ("node-name", "metrics-port")),
    IN_POD: Component(workloads.in_pod),
}
ALIASES = {"device-plugin": "plugin"}


def script() -> NoReturn:
    leave(main(sys.argv[1:]))


def main(arguments: list[str]) -> int:
    with signals.deferred():
        return min(guarded(lambda: _run(arguments)), 1)


def _run(arguments: list[str]) -> int:
    """Validate the component that the flags name. Return 0 if it is ready, and otherwise 1."""
    flags = parse_flags(arguments, os.environ)
    component = _component(flags)
    step = _step(flags)
    log.info("gpuvalidate %s validates the component %s", __version__, flags.component)
    status = 1
    try:
        if flags.component not in ("metrics", IN_POD):
            _prepare_status_directory(flags)
        component.run(step)
        status = 0
    except NotReady as error:
        _report_failure(step, error.findings)
    except Unreadable as error:
        _report_failure(step, [could_not_look(error)])
    except OSError as error:
        raise UsageError(f"cannot write the status files in {flags.output_dir}: {error.strerror}") from None
    if signal_name := signals.received():
        log.error("ended by %s", signal_name)
        return 1
    return status


def _report_failure(step: Step, findings: list[Finding]) -> None:
    """Log why the component is not ready, and write that as the pod's termination message."""
    if not signals.received():
        for finding in findings:
            log.error("not ready: %s", describe(finding))
    causes = [replace(finding, code=finding.code or step.flags.component) for finding in findings]
    step.write_termination_message(Report(node=step.flags.node_name, verdict="fail", causes=causes))


def _component(flags: Flags) -> Component:
    """Return the component that the flags name. Raises UsageError if it is unknown or lacks a flag."""
    if not flags.component:
        raise UsageError(f"--component or COMPONENT is required: one of {', '.join(list(COMPONENTS)[:-1])}")
    if flags.component not in COMPONENTS:
        raise unknown("component", flags.component, COMPONENTS)
    for name in COMPONENTS[flags.component].required_flags:
        if not getattr(flags, field_of(name)):
            raise UsageError(f"the component {flags.component} needs --{name} or {variable_of(name)}")
    return COMPONENTS[flags.component]


def _step(flags: Flags) -> Step:
    """Set up logging, and return the step with its settings and the components that it skips."""
    settings = settings_for(flags, os.environ)
    logs.configure(settings.log_level, settings.log_format)
    # An init container with an empty log looks stuck, so by default the steps log what they do. The checks do not.
    level = "NOTSET"
    if settings.log_level == "warning":
        level = "INFO"
    logging.getLogger(__package__).setLevel(level)
    options.verify_inputs(settings)
    # A name that is a component means the component, so one value serves every init container.
    words = [ALIASES.get(word, word) for word in settings.skip]
    rest = tuple(word for word in words if word not in COMPONENTS)
    for word in rest:
        if validator_of(word) not in BUILT_IN:
            raise UsageError(f"GPUVALIDATE_SKIP: {unknown('name', word, [*COMPONENTS, *BUILT_IN])}")
    return Step(flags, replace(settings, skip=rest), skipped=set(words) - set(rest))


def _prepare_status_directory(flags: Flags) -> None:
    """Create the directory of status files and, with --cleanup-all, empty it."""
    os.makedirs(flags.output_dir, exist_ok=True)
    if flags.cleanup_all:
        # The directory itself is a mount, and has no status files in subdirectories.
        for entry in list(os.scandir(flags.output_dir)):
            if not entry.is_dir(follow_symlinks=False):
                os.unlink(entry.path)
