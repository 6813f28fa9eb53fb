"""What every probe can answer: a call that failed."""

from msgspec import Struct


class Failure(Struct, frozen=True):
    """A call to the driver that returned an error, hung or crashed."""

    call: str
    code: int | None = None  # None when the call never returned
    detail: str = ""  # the code's name, or what became of the child
    hung: bool = False
    # The device files that the probe could not use, each with an errno's name. EPERM comes from a device cgroup.
    refused: dict[str, str] = {}
    signal: int | None = None  # the one that killed the child

    def __str__(self) -> str:
        if self.code is None:
            return f"{self.call}: {self.detail}"
        if self.detail:
            return f"{self.call} returned {self.code} ({self.detail})"
        return f"{self.call} returned {self.code}"


class Answer(Struct, frozen=True, kw_only=True):
    """The base of what a probe returns."""

    failure: Failure | None = None


class CallFailed(Exception):
    def __init__(self, failure: Failure) -> None:
        self.failure = failure
