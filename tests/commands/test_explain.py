"""gpuvalidate explain."""

from tests.support.command import run_main

SITE = '''
from gpuvalidate import Code, check

HOT = Code("acme.hot", "The inlet is hot", "inspect-hardware", rule="Above 35 C.\\n\\nThe vendor\\nallows no more.")

@check()
def inlet():
    """The inlet is cool.

    It asks
    the BMC.
    """
    yield from ()
'''


def test_it_shows_a_codes_rule_and_a_checks_whole_docstring(tmp_path):
    (folder := tmp_path / "acme").mkdir()
    (folder / "checks.py").write_text(SITE)
    assert run_main("explain", "acme.hot", "--check-dirs", folder).text == (
        "acme.hot\n  The inlet is hot\n\n  Above 35 C.\n\n  The vendor allows no more.\n  action: inspect-hardware\n"
    )
    explained = run_main("explain", "acme.inlet", "--check-dirs", folder).text
    assert explained == "acme.inlet\n  The inlet is cool.\n\n  It asks the BMC.\n"
