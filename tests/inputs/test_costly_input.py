"""Small files that would cost a parser minutes or gigabytes are refused, and their harmless likenesses are not."""

import os

import pytest

from gpuvalidate import Root, Unreadable
from gpuvalidate.node.access.facts import Facts, Malformed
from gpuvalidate.node.access.formats import parse_toml, parse_yaml
from tests.support.command import run_main

DOTS = "a." * 100_000


def short(value):
    return str(value)[:20]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (f"\n{DOTS}a = 1", "c:2: .*over 32 parts"),
        (f"[{DOTS}a]", "over 32 parts"),
        (f"x = {{ {DOTS}a = 1 }}", "over 32 parts"),
        ('"=" . ' * 50_000 + "a = 1", "over 32 parts"),
        (f'x = """\n\\""" # """\n{DOTS}a = 1', "c:3: .*over 32 parts"),
        (f"x = ['\\', {{ {DOTS}a = 1 }}]", "over 32 parts"),
        ("".join(f"[t{number}]\n" for number in range(100_001)), "too many keys"),
        ("x = 0x" + "f" * 100_000, "number is too long"),
    ],
    ids=short,
)
def test_costly_toml_is_refused(text, said):
    with pytest.raises(Malformed, match=said):
        parse_toml(text, "c")


@pytest.mark.parametrize("quote", ['"', "'", '"""', "'''"])
def test_dots_in_toml_strings_comments_and_numbers_are_no_key(quote):
    text = f"# {DOTS}\nx = {quote}{DOTS}{quote}\ny = [{'1.5, ' * 100}]\n"
    assert parse_toml(text, "c") == {"x": DOTS, "y": [1.5] * 100}


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("x: 1" + ":1" * 100_000, "number is too long"),
        ("x: !!timestamp soon", "unreadable value"),
        ("x: !!bool maybe", "unreadable value"),
        ("x: &x [*x]", "too many values"),
        (f"x: &x {DOTS}\ny: [{'*x, ' * 1000}]", "too many values"),
    ],
    ids=short,
)
def test_costly_or_mistyped_yaml_is_refused(text, said):
    with pytest.raises(Malformed, match=said):
        parse_yaml(text, "c")


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("host-root: /" + "a/" * 50_000, "longer than 4096"),
        ("keywords: " + "a " * 400_000, "longer than 128 KiB"),
        ("? " + "a" * 900_000 + "\n: 1", "unknown key"),
        ("wait: " + "x" * 100_000, "expected a duration"),
    ],
    ids=short,
)
def test_a_huge_value_in_the_config_is_refused_in_a_short_line(tmp_path, line, said):
    (tmp_path / "c.yaml").write_text(line)
    outcome = run_main("--config", tmp_path / "c.yaml")
    assert (outcome.status, said in outcome.log, len(outcome.log) < 2100) == (2, True, True)


@pytest.mark.parametrize("path", ["/a" * 500_000, "/a" * 2000], ids=["past-the-limit", "within-it"])
def test_a_long_path_that_is_absent_takes_few_looks(tmp_path, monkeypatch, path):
    looks = []
    readlink = os.readlink
    monkeypatch.setattr(os, "readlink", lambda local: looks.append(local) or readlink(local))
    root = Root(str(tmp_path), Facts())
    assert (root.stat(path), root.read(path), root.link(path), root.names(path)) == (None, None, None, [])
    assert len(looks) < 20


def test_a_mount_beneath_an_absent_directory_is_still_found(tmp_path):
    (tmp_path / "real").write_text("found")
    (tmp_path / "link").symlink_to("real")
    root = Root("/no/such", Facts(), mounts={"/run/nvidia/driver": str(tmp_path)})
    assert root.value("/run/nvidia/driver/link") == "found"


def test_a_glob_is_bounded(tmp_path, monkeypatch):
    root = Root(str(tmp_path), Facts())
    assert root.glob("/*" * 2000) == root.glob("/*" * 500_000) == []
    for name in "abc":
        (tmp_path / name).symlink_to(".")
    monkeypatch.setattr("gpuvalidate.node.access.root.MOST_NAMES", 100)
    with pytest.raises(Unreadable, match="matches more than 100 paths"):
        Root(str(tmp_path), Facts()).glob("/*" * 30)
