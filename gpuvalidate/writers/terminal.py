"""The report that a person reads: a line per validator, then each cause with its evidence and fix."""

import os
import textwrap
from collections.abc import Mapping
from typing import NamedTuple, TextIO

from gpuvalidate.report.model import CheckResult, Finding, Report, overall
from gpuvalidate.text import counted, printable, some_of
from gpuvalidate.writers import measurements

BOLD, DIM, RED, GREEN, YELLOW, CYAN = "1", "2", "1;31", "1;32", "1;33", "36"
LABELS = {
    "passed": ("ok", GREEN),
    "warned": ("warn", YELLOW),
    "failed": ("FAIL", RED),
    "error": ("????", YELLOW),
    "blocked": ("--", DIM),
    "skipped": ("skip", DIM),
}
VERDICTS = {"pass": ("PASS", GREEN), "fail": ("FAIL", RED), "undecided": ("UNDECIDED", YELLOW)}
MOST_EVIDENCE = 6
INDENT = " " * 6
LOG_WIDTH = 120  # of a table that is not written to a terminal


class Style(NamedTuple):
    colour: bool = False
    width: int | None = None  # a log is not wrapped, so that it can be searched

    @classmethod
    def of(cls, stream: TextIO | None, environ: Mapping[str, str]) -> "Style":
        """The style that suits a stream: colour and wrapping only on a terminal."""
        if stream is None or not stream.isatty():
            return cls(colour=bool(environ.get("FORCE_COLOR")))
        colour = not environ.get("NO_COLOR") and environ.get("TERM") != "dumb"
        columns = os.get_terminal_size(stream.fileno()).columns
        if not columns:
            return cls(colour)
        return cls(colour, width=max(columns, 40))

    def paint(self, text: str, code: str) -> str:
        """The text in the colour of an ANSI code, if this style has colour."""
        if self.colour and code:
            return f"\x1b[{code}m{text}\x1b[0m"
        return text

    def block(self, label: str, label_code: str, text: str, code: str = "") -> list[str]:
        """`text` beside `label`, wrapped under itself. Paths and commands are never split."""
        pieces = [printable(text)]
        if self.width:
            room = max(self.width - len(label) - 1, 20)
            pieces = textwrap.wrap(pieces[0], room, break_long_words=False, break_on_hyphens=False) or [""]
        margins = [self.paint(label, label_code), *[" " * len(label)] * len(pieces)]
        return [(margin + self.paint(piece, code)).rstrip() for margin, piece in zip(margins, pieces, strict=False)]


PLAIN = Style()


def render(report: Report, style: Style = PLAIN) -> str:
    if [cause.kind for cause in report.causes] == ["no-gpu"] and not report.excerpt:
        return f"{style.paint('FAIL', RED)}  {printable(report.headline)}\n"
    label, code = VERDICTS[report.verdict]
    return paragraphs(
        _validator_lines(report, style),
        _measurement_lines(report, style),
        *(finding_lines("cause", RED, cause, style) for cause in report.causes),
        *(finding_lines("warn", YELLOW, warning, style) for warning in report.warnings),
        aside_lines(_asides(report), style),
        style.block(f"{label}  ", code, _closing(report)),
    )


def paragraphs(*parts: list[str]) -> str:
    """The lines of each part, with a blank line between the parts that have any."""
    return "\n\n".join("\n".join(lines) for lines in parts if lines) + "\n"


def aside_lines(asides: list[tuple[str, str]], style: Style) -> list[str]:
    """Each text after its label."""
    return [line for label, text in asides for line in style.block(f"{label}: ", YELLOW, text)]


def finding_lines(label: str, code: str, finding: Finding, style: Style) -> list[str]:
    """A finding's summary, evidence and fix, and a last line with its code."""
    lines = style.block(f"{label:<6}", code, finding.summary, BOLD)
    evidence = finding.evidence
    if len(evidence) > MOST_EVIDENCE + 1:
        evidence = [*evidence[:MOST_EVIDENCE], f"and {len(evidence) - MOST_EVIDENCE} more in --json"]
    for line in evidence:
        lines += style.block(f"{INDENT}| ", DIM, line)
    lines += style.block(f"{INDENT}fix: ", CYAN, finding.fix)
    remarks = [finding.code]
    if finding.subject not in ("node", "container"):
        remarks.append(finding.subject)
    if finding.explains:
        remarks.append(f"explains {counted(len(finding.explains), 'other check')}")
    if finding.tuned:
        remarks.append(f"config: {finding.tuned}")
    return lines + style.block(INDENT, "", f"[{', '.join(remarks)}]", DIM)


def _validator_lines(report: Report, style: Style) -> list[str]:
    groups = report.by_validator()
    width = max(map(len, groups), default=0)
    lines = []
    for name, results in groups.items():
        label, code = LABELS[overall(results)]
        lines += style.block(f"{label:<6}{printable(name):<{width}}  ", code, _validator_summary(results), DIM)
    return lines


def _measurement_lines(report: Report, style: Style) -> list[str]:
    lines: list[str] = []
    for table in measurements.tables(report):
        for names, units, *rows in measurements.aligned(table, style.width or LOG_WIDTH):
            lines += [style.paint(names, BOLD), style.paint(units.rstrip(), DIM), *rows]
    return lines + [style.paint(caveat, DIM) for caveat in measurements.caveats([report])]


def _validator_summary(results: list[CheckResult]) -> str:
    """A few words on one validator's checks."""
    status = overall(results)
    deciding = [result for result in results if result.status == status]
    codes = ", ".join(dict.fromkeys(code for result in deciding for code in result.codes))
    if status == "failed":
        return codes
    if status == "blocked":
        return f"blocked by {codes}"
    if status == "error":
        return f"{counted(len(deciding), 'check')} could not decide"
    if status == "skipped":
        return _why_skipped(results)
    return _what_was_proven(results)


def _why_skipped(results: list[CheckResult]) -> str:
    if any(map(_is_not_in_the_file, results)):
        return "not in the file"
    return next((result.reason for result in results if result.skip_kind != "not-selected"), "not selected")


def _what_was_proven(results: list[CheckResult]) -> str:
    """The checks' own notes or else their number, and how many could not look."""
    parts = list(dict.fromkeys(note for result in results for note in result.notes))
    if not parts:
        parts = [_checks_on_gpus([result for result in results if result.status in ("passed", "warned")])]
    if unchecked := sum(result.unchecked for result in results):
        parts.append(f"{unchecked} not checked")
    return ", ".join(parts)


def _checks_on_gpus(results: list[CheckResult]) -> str:
    gpus = {subject for result in results for subject in result.subjects if subject.startswith("gpu ")}
    if gpus:
        return f"{counted(len(results), 'check')} on {counted(len(gpus), 'GPU')}"
    return counted(len(results), "check")


def _is_not_in_the_file(result: CheckResult) -> bool:
    return result.skip_kind == "not-recorded"


def _asides(report: Report) -> list[tuple[str, str]]:
    """What else a reader should know, each with its label."""
    return [
        *(("repair", change) for change in report.repairs),
        *(("ignored by the config", f"{finding.summary} [{finding.code}]") for finding in report.ignored),
        *(("note", remark) for remark in report.remarks),
        *(("undecided", problem) for problem in report.run_problems),
        *_unanswered_checks(report),
    ]


def _unanswered_checks(report: Report) -> list[tuple[str, str]]:
    """The checks that could not look or decide. Those with one reason share a line."""
    sharing: dict[tuple[str, str], list[str]] = {}
    for result in report.checks:
        if _is_not_in_the_file(result):
            sharing.setdefault(("not checked", "the file does not hold their facts"), []).append(result.id)
        elif result.unchecked:
            sharing.setdefault(("not checked", result.reason), []).append(result.id)
        elif result.status == "error":
            sharing.setdefault(("undecided", result.reason), []).append(result.id)
    return [(label, f"{reason} [{some_of(ids, 1)}]") for (label, reason), ids in sharing.items()]


def _closing(report: Report) -> str:
    """Such as `gpu-7: 1 cause, 52 checks in 0.9 s`."""
    name = report.node
    if report.scope != "node":
        name = f"this container on {report.node}"
    counts = []
    if report.causes:
        counts.append(counted(len(report.causes), "cause"))
    if report.warnings:
        counts.append(counted(len(report.warnings), "warning"))
    if report.excerpt:
        counts.append(f"{report.coverage} checks replayed from {report.source}")
    elif report.replayed:
        counts.append(f"{counted(report.ran, 'check')} replayed")
    else:
        counts.append(f"{counted(report.ran, 'check')} in {report.seconds:.1f} s")
    return f"{name}: {', '.join(counts)}"
