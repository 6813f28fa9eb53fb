"""The sweep that every failing twin goes through finds a check that takes "could not look" for good news."""

import pytest

from tests.support.second_damage import silent_passes
from tests.support.sites import validator_directory

pytestmark = pytest.mark.e2e

CHECK = """
@check()
def mode(node):
    try:
        if node.text("/etc/acme.conf") == "bad":
            yield Fault("The mode is bad", ["/etc/acme.conf: bad"], "Change it")
    except Unreadable:
        {on_error}
"""


@pytest.mark.parametrize(
    ("on_error", "found"),
    [("pass", ["acme.mode, then /etc/acme.conf forbidden: passed without a word"]), ("raise", [])],
)
def test_a_swallowed_error_is_found(node, tmp_path, on_error, found):
    node.write("/etc/acme.conf", "bad")
    directory = validator_directory(tmp_path, checks=CHECK.format(on_error=on_error))
    assert silent_passes(node, [*directory, "--only=acme"], size=100) == found
