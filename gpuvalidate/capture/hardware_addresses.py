"""Find the MAC addresses, GUIDs and GIDs of network adapters, and make a stand-in for each."""

import re

WRITTEN_OUT = re.compile(
    r"(?<![0-9a-z])(?<![0-9a-f]:)(?:"
    r"[0-9a-f]{2}(?::[0-9a-f]{2}){5,19}"  # a MAC address, or the 20 bytes of an IPoIB one
    r"|[0-9a-f]{4}(?::[0-9a-f]{4}){3}(?:(?::[0-9a-f]{4}){4})?"  # a GUID or a GID, as sysfs writes them
    r")(?![0-9a-z]|:[0-9a-f])",
    re.IGNORECASE,
)
# udev can name an interface or an RDMA device after its MAC address or GUID.
IN_A_NAME = re.compile(r"\b(?:enx|ibx|rocex|rdmax)([0-9a-f]{16}|[0-9a-f]{12})\b")
# Bare digits could be any number, so these count only after the word, or under a key that has it.
BARE = re.compile(r"(?:guid|\bmac)\W{1,4}((?:0x)?(?:[0-9a-f]{16}|[0-9a-f]{12}))\b", re.IGNORECASE)


def hardware_addresses(texts: list[tuple[str, str]]) -> dict[str, str]:
    """The stand-in for each address, as it is written. `texts` has each string with the keys above it."""
    digits_of = {}
    for keys, text in texts:
        for found in WRITTEN_OUT.findall(text) + BARE.findall(f"{keys} {text}"):
            digits_of[found] = found.lower().removeprefix("0x").replace(":", "")
        digits_of |= {match[0]: match[1] for match in IN_A_NAME.finditer(text)}
    # A count and not a hash, since a maker's addresses are few enough to try them all. Zero means "no address".
    distinct = sorted({digits for digits in digits_of.values() if digits.strip("0")})
    numbers = {digits: number for number, digits in enumerate(distinct, 1)}
    return {
        written: _in_the_form_of(written, f"{numbers[digits]:0{len(digits)}x}")
        for written, digits in digits_of.items()
        if digits in numbers
    }


def _in_the_form_of(written: str, digits: str) -> str:
    """The written address with these digits in place of its own."""
    if ":" not in written:
        return written[: -len(digits)] + digits
    group = written.index(":")
    return ":".join(digits[start : start + group] for start in range(0, len(digits), group))
