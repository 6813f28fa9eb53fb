"""Facts are read once, can be recorded, and can be replayed.

A reader marked `@fact` takes a Root and plain, hashable arguments, and returns plain data of its annotated type.
Only the outermost fact is recorded: whatever a reader reads on its way, such as a config with passwords, is not.
"""

import copy
import functools
import inspect
import json
import re
import typing
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, TypeVar, cast

import msgspec

from gpuvalidate.redaction import without_secrets, without_site_values

Reader = TypeVar("Reader", bound=Callable[..., Any])
LATER = "(later)"
READERS: dict[str, Callable[..., Any]] = {}  # the built-in ones that have been imported, by their name in a label
JSON_TEXT = re.compile(r'"(?:[^"\\]|\\.)*"')


class Unreadable(Exception):
    """We could not look. That is not the same as absent: the check is undecided."""


class Malformed(Unreadable):
    """A file does not parse. The message gives a position, never the content."""

    def __init__(self, message: str, path: str = "") -> None:
        super().__init__(message)
        self.path = path


class NotRecorded(Exception):
    """A replayed file lacks a fact. Not a subclass of Unreadable, so that fallbacks cannot hide a missing fact."""


class NotChecked(Exception):
    """The check lacks the means to look. It is skipped, and undecided only if an option asked for it."""


class FactSource(Protocol):
    """A reader's first argument: a Root, or anything else that has a name and remembers facts."""

    @property
    def name(self) -> str: ...

    @property
    def facts(self) -> "Facts": ...


class _Call(NamedTuple):
    reader: Callable[..., Any]
    root_name: str
    arguments: tuple[Any, ...]

    @property
    def label(self) -> str:
        return label(self.reader, self.root_name, *self.arguments)

    @property
    def stored_label(self) -> str:
        """The label in a capture. A site's reader may take a `site` setting, such as a token, as an argument."""
        if _is_built_in(self.reader):
            return self.label
        return JSON_TEXT.sub(lambda found: json.dumps(without_site_values(json.loads(found[0]))), self.label)


class Facts:
    """The facts of one run. With `replayed`, entries by label, they come from there and nothing is read."""

    def __init__(self, replayed: dict[str, Any] | None = None) -> None:
        self._replayed = replayed
        self._known: dict[_Call, Any] = {}  # each call's value, or the Unreadable that it raised
        self._outermost: dict[_Call, None] = {}  # the calls to record, in order
        self._handed_over = 0
        self._depth = 0
        self._moment = ""  # what goes before a root's name in a label

    @property
    def replaying(self) -> bool:
        return self._replayed is not None

    def later(self) -> "Facts":
        """Return a view that reads each fact once more. What it reads is recorded with these facts."""
        view = copy.copy(self)
        view._moment = LATER
        return view

    def get(self, reader: Callable[..., Any], root: FactSource, arguments: tuple[Any, ...]) -> Any:
        """Return what the reader gives, or raise what it raises. It is called only the first time."""
        call = _Call(reader, self._moment + root.name, arguments)
        if call not in self._known:
            self._known[call] = self._read(call, root)
        if self._depth == 0:
            self._outermost[call] = None
        value = self._known[call]
        if isinstance(value, Unreadable):
            raise copy.copy(value)
        return value

    def recorded(self) -> dict[str, Any]:
        """Return each fact by label, as {"value": ...} or {"unreadable": why, "kind": the exception's name}."""
        return self._entries(list(self._outermost))

    def newly_recorded(self) -> dict[str, Any]:
        """Return those asked for since the last call, so that a run which later hangs has handed over what it read."""
        calls = list(self._outermost)[self._handed_over :]
        self._handed_over = len(self._outermost)
        return self._entries(calls)

    def _read(self, call: _Call, root: FactSource) -> Any:
        self._depth += 1
        try:
            if self._replayed is not None:
                return _recall(call, self._replayed.get(call.label) or self._replayed.get(call.stored_label))
            return call.reader(root, *call.arguments)
        except Unreadable as error:
            return error
        finally:
            self._depth -= 1

    def _entries(self, calls: list[_Call]) -> dict[str, Any]:
        entries = {}
        for call in calls:
            value = self._known[call]
            try:
                if isinstance(value, Unreadable):
                    why = str(value) if _is_built_in(call.reader) else without_secrets(str(value))
                    entries[call.stored_label] = {"unreadable": why, "kind": type(value).__name__}
                else:
                    entries[call.stored_label] = {"value": msgspec.to_builtins(value, str_keys=True)}
            except TypeError:  # not plain data: a replay loses only the checks that need it
                continue
        return entries


def fact(reader: Reader) -> Reader:
    """Mark a reader. Captures know it by its function name, so that name is unique and stays."""

    @functools.wraps(reader)
    def read_once(root: FactSource, *arguments: Any, **named: Any) -> Any:
        if named:
            bound = inspect.signature(reader).bind(root, *arguments, **named)
            bound.apply_defaults()
            if bound.kwargs:
                raise TypeError(f"the fact {reader.__name__} cannot have keyword-only arguments")
            arguments = bound.args[1:]
        return root.facts.get(reader, root, _without_defaults(reader, arguments))

    if _is_built_in(reader):
        READERS[reader.__name__] = reader
    return cast(Reader, read_once)


def label(reader: Callable[..., Any], root_name: str, *arguments: Any) -> str:
    """Return the key under which a capture holds this call, such as `["stat", "", "/dev/nvidia0"]`."""
    arguments = _without_defaults(inspect.unwrap(reader), arguments)
    name = reader.__name__
    if not _is_built_in(reader):
        name = f"{reader.__module__}.{reader.__qualname__}"
    return json.dumps([name, root_name, *msgspec.to_builtins(arguments, order="deterministic")])


def _without_defaults(reader: Callable[..., Any], arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """Drop the last arguments that equal their defaults, so that a call is the same fact however it is written."""
    if not _is_built_in(reader) or not reader.__defaults__:  # a site's captures hold its calls as they were written
        return arguments
    required = reader.__code__.co_argcount - 1 - len(reader.__defaults__)
    for position, default in reversed(list(enumerate(reader.__defaults__, required))):
        if arguments[position:] == (default,):
            arguments = arguments[:position]
    return arguments


def _is_built_in(reader: Callable[..., Any]) -> bool:
    return reader.__module__.partition(".")[0] == "gpuvalidate"


def split_label(label: str) -> tuple[str, str, list[Any]]:
    """Return the reader's name, the root's name and the arguments. Raises ValueError for other text."""
    match json.loads(label):
        case [str(name), str(root), *arguments]:
            return name, root, arguments
    raise ValueError("not the label of a fact")


def describe(label: str) -> str:
    """Return a label in words, such as `stat /srv/jail/dev/nvidia0` or `loaded_module`."""
    name, root, arguments = split_label(label)
    words = [_as_text(argument) for argument in arguments if argument not in ("", None)]
    if words and words[0].startswith("/"):
        return " ".join([name, root + words[0], *words[1:]])
    return " ".join(filter(None, [name, root, *words]))


def _as_text(argument: Any) -> str:
    if isinstance(argument, str):
        return argument
    return json.dumps(argument)


def _recall(call: _Call, entry: Any) -> Any:
    """Return the value in a capture's entry, or raise the error in it."""
    if not isinstance(entry, dict) or not entry.keys() & {"value", "unreadable"}:
        raise NotRecorded(f"the file does not hold the fact {describe(call.label)}")
    if "value" not in entry:
        error_class = _classes_by_name(Unreadable).get(str(entry.get("kind")), Unreadable)
        raise error_class(str(entry["unreadable"]))
    try:
        return msgspec.convert(entry["value"], _result_type(call.reader), str_keys=True)
    except msgspec.ValidationError as error:
        raise NotRecorded(f"the file holds the fact {describe(call.label)} in another form: {error}") from None


def _classes_by_name(base: type[Unreadable]) -> dict[str, type[Unreadable]]:
    classes = {base.__name__: base}
    for subclass in base.__subclasses__():
        classes = _classes_by_name(subclass) | classes
    return classes


@functools.cache
def _result_type(reader: Callable[..., Any]) -> Any:
    return typing.get_type_hints(reader).get("return", Any)
