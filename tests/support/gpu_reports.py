"""Reports of a node whose GPUs may be faulty, busy or replaced."""

from gpuvalidate.report.model import CheckResult, Finding, Report

KERNEL, WRONG = "cuda.kernel", "cuda.wrong-result"
ECC, ECC_ERRORS = "health.ecc", "health.ecc-errors"


def subject(slot):
    return f"gpu 0000:{slot:02x}:00.0"


def _check(name, code, examined, faulty):
    validator = name.partition(".")[0]
    causes = [Finding(code, validator, subject(slot), f"GPU {slot} is faulty", [], "Reset it") for slot in faulty]
    result = CheckResult(name, validator, "passed", subjects=[subject(slot) for slot in examined])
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
        kernel_result.status, kernel_result.reason = "skipped", "not selected"
    else:
        inventory["workload"] = {"tested": len(free), "busy": len(gpus) - len(free)}
    if released:
        ecc_result.subjects, kernel_result.subjects = [], []
    elif kernel and not free:
        kernel_result.status, kernel_result.reason = "skipped", "no free device to test"
    causes = ecc_causes + kernel_causes
    verdict = "fail" if causes else "pass"
    return Report(
        node=node, verdict=verdict, causes=causes, checks=[ecc_result, kernel_result], inventory=inventory, **more
    )
