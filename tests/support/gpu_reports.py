"""Reports of a node whose GPUs may be faulty, busy or replaced."""

import functools

import msgspec

from gpuvalidate import Settings
from gpuvalidate.report.model import CheckResult, Finding, Report
from gpuvalidate.report.upgrade import upgraded
from gpuvalidate.run.engine.catalog import Catalog

KERNEL, WRONG = "cuda.kernel", "cuda.wrong-result"
ECC, ECC_ERRORS = "health.ecc", "health.ecc-errors"


@functools.cache
def catalog():
    """The real checks and codes, so that a test fails if one lacks a declaration."""
    return Catalog(Settings())


def real_check(check_id):
    return next(check for check in catalog().checks if check.id == check_id)


def subject(slot):
    return f"gpu 0000:{slot:02x}:00.0"


def _check(name, code, examined, faulty):
    validator = name.partition(".")[0]
    causes = [Finding(code, validator, subject(slot), f"GPU {slot} is faulty", [], "Reset it") for slot in faulty]
    result = CheckResult(name, validator, "passed", subjects=[subject(slot) for slot in examined])
    result.gpu_use = real_check(name).options.gpu_use
    if causes:
        result.status, result.codes = "failed", [code]
    return result, causes


def run_on(node="gpu-1", gpus=None, wrong=(), ecc=(), busy=(), kernel=True, released=False, **more):
    """`gpus` maps each slot to the UUID of the GPU in it. A `released` report names no subjects, as version 0.1.0."""
    gpus = gpus or {0: "GPU-a", 1: "GPU-b"}
    free = [slot for slot in gpus if kernel and slot not in busy]
    ecc_result, ecc_causes = _check(ECC, ECC_ERRORS, gpus, ecc)
    kernel_result, kernel_causes = _check(KERNEL, WRONG, free, [slot for slot in wrong if slot in free])
    listed = [{"address": subject(slot).removeprefix("gpu "), "uuid": uuid} for slot, uuid in gpus.items()]
    inventory = {"driver": "550.90.12", "gpus": listed}
    if not kernel:
        kernel_result.skip("not-selected", "not selected")
    else:
        inventory["workload"] = {"tested": len(free), "busy": len(gpus) - len(free)}
    if released:
        ecc_result.subjects, kernel_result.subjects = [], []
    elif kernel and not free:
        kernel_result.skip("not-applicable", "no free device to test")
    causes = ecc_causes + kernel_causes
    verdict = "fail" if causes else "pass"
    report = Report(
        node=node, verdict=verdict, causes=causes, checks=[ecc_result, kernel_result], inventory=inventory, **more
    )
    if released:
        return upgraded(without_new_keys(msgspec.to_builtins(report)))
    return report


def without_new_keys(report):
    """A report's JSON as it was before it had a revision."""

    def without(table, *keys):
        return {key: value for key, value in table.items() if key not in keys}

    old = without(report, "revision", "excerpt")
    old["checks"] = [without(check, "skip_kind", "repeats", "gpu_use") for check in report["checks"]]
    for key in ("causes", "warnings", "ignored"):
        old[key] = [without(finding, "kind", "general_fix") for finding in report[key]]
    return old
