"""The kernel takes only signed modules, and the nvidia module is not signed with a key that it trusts."""

import re
import shlex
from typing import NamedTuple

from gpuvalidate import Code, Fault, Root
from gpuvalidate.node.access.optional import if_recorded
from gpuvalidate.node.kernel.log import last_match, quoted, readable_log
from gpuvalidate.node.kernel.module_files import ModuleFile
from gpuvalidate.node.kernel.module_rules import signatures_demanded

UNSIGNED = Code(
    "driver.secure-boot",
    "The kernel takes only modules signed with a key that it trusts, usually because of Secure Boot, and the nvidia"
    " module is not. modprobe says 'Key was rejected by service'.",
    action="reconfigure",
    rule="Secure Boot, kernel lockdown and module.sig_enforce each demand a signature. It fails if one of them"
    " is on and the module's file has no signature, or if the kernel logged a rejection that fits the file.",
)
SIGNING_KEYS = ("/var/lib/shim-signed/mok/MOK.der", "/var/lib/dkms/mok.pub", "/etc/pki/akmods/certs/public_key.der")
SIGNED_BY_THE_DISTRIBUTION = "install your distribution's signed modules"
UNKNOWN_KEY = "module with unavailable key is rejected"
NO_SIGNATURE = "unsigned modules? (loading )?is (rejected|restricted)"


class Demand(NamedTuple):
    """What shows that only signed modules load."""

    evidence: list[str]
    secure_boot: bool  # it is known to be on

    @property
    def who(self) -> str:
        if self.secure_boot:
            return "Secure Boot"
        return "The kernel's signature check"


_signatures_demanded = if_recorded(otherwise=None)(signatures_demanded)


def signature_demand(node: Root) -> Demand:
    """Return the demand for signatures, with no evidence if none is known. A bug report has only the log for that."""
    logged = quoted(last_match(readable_log(node), "secure boot"))
    evidence = _signatures_demanded(node)
    if evidence is None:
        evidence = logged
    return Demand(evidence, secure_boot=bool(logged or last_match(evidence, "secure boot")))


def rejected_signature(node: Root, file: ModuleFile | None, log: list[str]) -> Fault | None:
    """Return a fault if the kernel rejects this module's signature, or will. `log` is of the last attempt to load."""
    demand = signature_demand(node)
    complaint = _complaint(file, log)
    evidence = list(demand.evidence)
    if file and file.signed is False and (evidence or complaint):
        evidence.append(f"{file.path} has no signature")
    elif not complaint:
        return None
    why = "it is unsigned"
    if last_match(complaint, "unavailable key"):
        why = "its signature's key is not enrolled"
    summary = f"{demand.who} rejects the nvidia module: {why}"
    return Fault(summary, evidence=evidence + complaint, fix=sign_module(node, demand), code=UNSIGNED)


def signature_rejections(log: list[str]) -> list[str]:
    """Return the lines that reject a signature. Unlike other refusals, it cannot be over while the file is the same."""
    return [line for line in log if re.search(f"{UNKNOWN_KEY}|{NO_SIGNATURE}", line, re.IGNORECASE)]


def _complaint(file: ModuleFile | None, log: list[str]) -> list[str]:
    """Quote the kernel's rejection of a module. It does not say of which, so the words must fit our file."""
    words = []
    if not file or file.signed is not False:
        words.append(UNKNOWN_KEY)
    if not file or not file.signed:
        words.append(NO_SIGNATURE)
    return quoted(last_match(log, "|".join(words)))


def sign_module(node: Root, demand: Demand) -> str:
    """Return the fix for a rejected module. The kernel trusts a key that the user enrols only under Secure Boot."""
    enrol = "Sign the module and enrol the key with mokutil --import"
    if key := next((path for path in SIGNING_KEYS if node.known_to_exist(path)), None):
        enrol = f"mokutil --import {shlex.quote(key)}, and build the module again if it is unsigned"
    enrol += ", then drain the node, reboot it and confirm at the console"
    if demand.evidence and not demand.secure_boot:
        return (
            "If the kernel arguments have module.sig_enforce or lockdown, take them out, then drain the node and reboot"
            f" it. If mokutil --sb-state shows Secure Boot: {enrol}. Otherwise {SIGNED_BY_THE_DISTRIBUTION}"
        )
    return f"{enrol}. Or {SIGNED_BY_THE_DISTRIBUTION}, or turn Secure Boot off"
