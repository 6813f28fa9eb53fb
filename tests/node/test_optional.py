"""Readers that a check can do without."""

import pytest

from gpuvalidate import Fault, Missing, NotApplicable, Unreadable
from gpuvalidate.node.access.facts import Facts, NotRecorded
from gpuvalidate.node.access.optional import if_known, if_recorded
from gpuvalidate.node.access.root import Root

NO_ANSWERS = [Unreadable("denied"), NotApplicable("Jetson"), Missing(Fault("no module", [], "load it"))]


def fail(error):
    raise error


@pytest.mark.parametrize("optional", [if_known, if_recorded])
def test_a_fact_that_the_file_lacks_gives_the_fallback(optional):
    node = Root("/", Facts({'["value", "", "/held"]': {"value": "1"}}))
    value = optional(otherwise="unknown")(node.value)
    assert (value("/held"), value(path="/lacking")) == ("1", "unknown")
    with pytest.raises(NotRecorded):
        node.value("/lacking")


@pytest.mark.parametrize("error", NO_ANSWERS)
def test_only_a_hint_goes_on_where_the_node_gave_no_answer(error):
    assert if_known(otherwise=[])(fail)(error) == []
    with pytest.raises(type(error)):
        if_recorded(otherwise=[])(fail)(error)


def test_a_bug_is_never_hidden():
    with pytest.raises(KeyError):
        if_known(otherwise=None)(fail)(KeyError())


def test_a_generator_is_refused():
    def lines():
        yield "one"

    with pytest.raises(TypeError, match="lines is a generator"):
        if_known(otherwise=[])(lines)
