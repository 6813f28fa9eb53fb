"""Mark what differs between any two runs or nodes, such as a time, a process id or a reading. `diff` leaves it out.

Write `temperature: Varying[int]` for one field, and `def uptime(root: Root) -> Varying[float]` for a whole fact.
"""

from typing import Annotated, TypeVar

from msgspec import Meta

Value = TypeVar("Value")
VARIES = "varies"
Varying = Annotated[Value, Meta(extra={VARIES: True})]
