"""Find the files and the commands' output in a bug report. A section is decoded only when it is asked for."""

import posixpath
import re
from collections.abc import Iterator

from gpuvalidate.node.access.facts import Malformed
from gpuvalidate.text import decode

START = b"Start of NVIDIA bug report log file"
SMI_STARTS = (b"=NVSMI LOG=", b"<nvidia_smi_log>")
END = b"End of NVIDIA bug report log file"
MOST_SECTIONS = 50_000
# A line of underscores, and the section's title after it.
HEADING = re.compile(rb"\n_{20,200}\n(?=\s{0,20}([^\n]{0,300}))")
SMI_COMMAND = re.compile(r"^\S*nvidia-smi (.*)\n", re.MULTILINE)


class Sections:
    """One bug report. `whole` tells whether it has its last line."""

    def __init__(self, data: bytes) -> None:
        """Raises Malformed."""
        end = data.rfind(END)
        self.whole = end >= 0
        goes_on = self.whole and any(data.find(mark, end) >= 0 for mark in (START, *SMI_STARTS))
        if data.count(START) > 1 or goes_on:
            raise Malformed("it is several files joined into one; give each by itself")
        self._data = data
        self._places: dict[str, slice] = {}
        # A section counts once the next one has begun, so one that is cut short is left out.
        previous = None
        for count, heading in enumerate(HEADING.finditer(data)):
            if count > MOST_SECTIONS:
                raise Malformed(f"it has more than {MOST_SECTIONS:,} sections")
            if previous:
                title = decode(previous[1]).replace("/./", "/").strip()
                self._places.setdefault(title, slice(previous.start(1), heading.start() + 1))
            previous = heading

    def uname(self) -> list[str]:
        """The words of `uname -a`."""
        start = self._data.find(START)
        if line := re.search(r"^uname: (.*)\n", decode(self._data[start : start + 4096]), re.MULTILINE):
            return line[1].split()
        return []

    def file(self, path: str) -> str | None:
        """A file's text. None if the report does not hold it."""
        if f"*** {path}" not in self._places:
            return None
        return re.sub(r"\A\*\*\* ls: .*\n", "", self._body(f"*** {path}")).strip("\n") + "\n"

    def listing(self, path: str) -> str:
        """What `ls -l --full-time` said of a file. Older reports do not hold that."""
        if f"*** {path}" not in self._places:
            return ""
        return self._body(f"*** {path}").partition("\n")[0]

    def says_missing(self, path: str) -> bool:
        """Whether the script looked for this file and did not find it."""
        return f"*** {path} does not exist" in self._places

    def paths(self, pattern: str) -> list[str]:
        """The paths of the files in the report that match a regular expression."""
        return [title[4:] for title in self._places if re.fullmatch(rf"\*\*\* {pattern}", title)]

    def outputs(self, program: str) -> Iterator[str]:
        """What each run of a program printed."""
        for title in self._titles_of(program):
            yield self._body(title)

    def reaches(self, program: str) -> bool:
        """Whether the report holds this program's section, and so all that come before it."""
        return bool(self._titles_of(program))

    def smi_outputs(self) -> dict[str, str]:
        """What nvidia-smi printed, by its arguments. One section holds several runs."""
        outputs: dict[str, str] = {}
        for title in self._titles_of("nvidia-smi"):
            pieces = SMI_COMMAND.split(f"{title}\n{self._body(title)}")[1:]
            outputs = dict(zip(pieces[::2], pieces[1::2], strict=True)) | outputs
        return outputs

    def _titles_of(self, program: str) -> list[str]:
        return [title for title in self._places if posixpath.basename(title.partition(" ")[0]) == program]

    def _body(self, title: str) -> str:
        return decode(self._data[self._places[title]]).partition("\n")[2]
