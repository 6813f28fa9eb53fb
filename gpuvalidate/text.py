"""Turn bytes into text, and keep text from a node harmless and readable."""

import codecs


def as_utf8(data: bytes) -> bytes:
    """Return saved text as plain UTF-8 with Unix line ends. Editors add a BOM, and PowerShell writes UTF-16."""
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        data = data.decode("utf-16", "replace").encode()
    return data.removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n").replace(b"\r", b"\n")


def decode(data: bytes) -> str:
    """Return the text, however it was saved."""
    return as_utf8(data).decode(errors="replace")


def printable(text: str) -> str:
    """Return the text as one line in which no character can steer a terminal or break XML."""
    if text.isprintable():
        return text
    return "".join(map(_printable_character, text))


def _printable_character(character: str) -> str:
    if character.isprintable():
        return character
    if character in "\t\n":
        return " "
    return character.encode("unicode_escape").decode()


def counted(number: int, noun: str) -> str:
    """Return words such as `1 node` or `2 nodes`."""
    if number == 1:
        return f"1 {noun}"
    return f"{number} {noun}s"


def some_of(names: list[str], most: int = 8) -> str:
    """Return words such as `a, b and 3 more`."""
    if len(names) <= most:
        return ", ".join(names)
    return f"{', '.join(names[:most])} and {len(names) - most} more"


def in_brief(names: list[str]) -> str:
    """Return `a`, `a and b`, or `a and 2 more`."""
    if len(names) < 3:
        return " and ".join(names)
    return some_of(names, most=1)


def shortened(text: str, limit: int = 200) -> str:
    """Return the text, with its middle left out if it is longer than the limit."""
    if len(text) <= limit:
        return text
    return f"{text[: limit // 2]}...{text[-(limit // 2) :]}"
