"""Readers that a check can do without."""

import pytest

from gpuvalidate import Unreadable
from gpuvalidate.node.access.facts import Facts, NotRecorded
from gpuvalidate.node.access.optional import if_known, if_recorded
from gpuvalidate.node.access.root import Root


def fail(error):
    raise error


@pytest.mark.parametrize("optional", [if_known, if_recorded])
def test_a_fact_that_the_file_lacks_gives_the_fallback(optional):
    node = Root("/", Facts({'["value", "", "/held"]': {"value": "1"}}))
    value = optional(otherwise="unknown")(node.value)
    assert (value("/held"), value(path="/lacking")) == ("1", "unknown")
    with pytest.raises(NotRecorded):
        node.value("/lacking")


def test_only_a_hint_goes_on_where_the_node_is_unreadable():
    assert if_known(otherwise=[])(fail)(Unreadable("denied")) == []
    with pytest.raises(Unreadable):
        if_recorded(otherwise=[])(fail)(Unreadable("denied"))


def test_a_bug_is_never_hidden():
    with pytest.raises(KeyError):
        if_known(otherwise=None)(fail)(KeyError())


def test_a_generator_is_refused():
    def lines():
        yield "one"

    with pytest.raises(TypeError, match="lines is a generator"):
        if_known(otherwise=[])(lines)
