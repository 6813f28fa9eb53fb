"""What a built-in check gets for an optional or a lazy argument."""

from unittest.mock import Mock

import pytest

from gpuvalidate import Fault, Missing, NotApplicable, Unreadable
from gpuvalidate.arguments import IfKnown, IfRecorded, Lazy, call_with_fixtures
from gpuvalidate.node.access.facts import NotRecorded

ERRORS = [NotRecorded("lacking"), Unreadable("denied"), NotApplicable("Jetson"), Missing(Fault("no module", [], ""))]


def argument(annotation, *answers):
    """The argument of this annotation, and pytest's request, whose fixture gives or raises these in turn."""

    def check(nvml: annotation):
        return nvml

    request = Mock(getfixturevalue=Mock(side_effect=answers))
    return call_with_fixtures(check)(request), request


@pytest.mark.parametrize("error", ERRORS)
def test_each_kind_of_argument_does_without_only_what_it_declares(error):
    assert argument(IfKnown[int], error)[0] is None
    with pytest.raises(type(error)):
        argument(int, error)
    if isinstance(error, NotRecorded):
        assert argument(IfRecorded[int], error)[0] is None
    else:
        with pytest.raises(type(error)):
            argument(IfRecorded[int], error)


def test_a_lazy_fixture_is_not_set_up_until_it_is_called():
    nvml, request = argument(Lazy[int], 7, Unreadable("denied"))
    assert not request.getfixturevalue.called
    assert nvml() == 7
    with pytest.raises(Unreadable):
        nvml()


def test_a_lazy_fixture_may_be_optional_too():
    nvml, request = argument(Lazy[IfKnown[int]], Unreadable("denied"))
    assert not request.getfixturevalue.called
    assert nvml() is None
