"""Recording and recalling facts."""

import ast
import json
from collections import Counter
from pathlib import Path

import pytest

from gpuvalidate import Root, Unreadable, fact
from gpuvalidate.node.access.facts import Facts, Malformed, NotRecorded

PROJECT = Path(__file__).parents[2]


@fact
def word_count(root: Root, path: str, least: int = 0) -> tuple[int, bool]:
    words = (root.text(path) or "").split()
    if "?" in words:
        raise Malformed(f"{path}:1: not a word")
    return len(words), len(words) >= least


@fact
def not_plain(root: Root) -> object:
    return object()


def replaying(live):
    return Root("/nowhere", Facts(json.loads(json.dumps(live.facts.recorded()))))


@pytest.fixture
def live(tmp_path):
    (tmp_path / "words").write_text("the password is hunter2")
    (tmp_path / "bad").write_text("?")
    return Root(str(tmp_path), Facts())


def test_fact_names_are_unique():
    """A capture knows a fact by its bare name, so a second reader of that name would be given the first one's value."""
    names = Counter(
        function.name
        for folder in ("gpuvalidate", "plugins", "suites")
        for file in (PROJECT / folder).rglob("*.py")
        for function in ast.walk(ast.parse(file.read_text()))
        if isinstance(function, ast.FunctionDef) and "fact" in map(ast.unparse, function.decorator_list)
    )
    assert names["stat"] == names["loaded_module"] == 1
    assert [name for name, count in names.items() if count > 1] == []


def test_only_the_outermost_fact_is_recorded(live):
    assert word_count(live, "/words") == (4, True)
    assert "hunter2" not in json.dumps(live.facts.recorded())
    assert word_count(replaying(live), "/words") == (4, True)


def test_arguments_may_be_named(live):
    assert word_count(live, least=5, path="/words") == (4, False)
    assert word_count(replaying(live), "/words", 5) == (4, False)


def test_an_error_is_replayed_with_its_kind(live):
    with pytest.raises(Malformed):
        word_count(live, "/bad")
    with pytest.raises(Malformed, match="/bad:1: not a word"):
        word_count(replaying(live), "/bad")


def test_a_gap_in_a_capture_is_not_mistaken_for_an_unreadable_file(live):
    with pytest.raises(NotRecorded, match="word_count /words") as raised:
        word_count(replaying(live), "/words")
    assert not isinstance(raised.value, Unreadable)


@pytest.mark.parametrize("entry", [{"value": "four"}, {}, [], None])
def test_a_fact_of_another_form_is_a_gap(live, entry):
    word_count(live, "/words")
    with pytest.raises(NotRecorded):
        word_count(Root("/nowhere", Facts(dict.fromkeys(live.facts.recorded(), entry))), "/words")


def test_a_fact_that_is_not_plain_data_spoils_no_other(live):
    not_plain(live), word_count(live, "/words")
    assert word_count(replaying(live), "/words") == (4, True)


def test_each_fact_is_handed_over_once(live):
    word_count(live, "/words")
    first = live.facts.newly_recorded()
    word_count(live, "/words"), live.names("/")
    second = live.facts.newly_recorded()
    assert (len(first), len(second)) == (1, 1)
    assert first | second == live.facts.recorded()
