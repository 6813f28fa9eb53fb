"""Write the pages of docs/reference/ that come from the source: python scripts/make_docs.py"""

import contextlib
import inspect
import io
import json
import os
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import get_args
from unittest import mock

import msgspec
import yaml
from prometheus_client.parser import text_string_to_metric_families

import gpuvalidate
from gpuvalidate import Code, Settings, cli, signals
from gpuvalidate.api import checks, findings, values
from gpuvalidate.api.option import Option
from gpuvalidate.commands.explain import paragraphs_of
from gpuvalidate.commands.shared import node_reports
from gpuvalidate.fleet import codes as fleet_codes
from gpuvalidate.fleet.schema import report_schema
from gpuvalidate.gate.flaws import Flaw
from gpuvalidate.gate.kubernetes.record import Record
from gpuvalidate.history import stored
from gpuvalidate.inputs import reading
from gpuvalidate.inputs.archives import formats as archive_formats
from gpuvalidate.inputs.archives import members
from gpuvalidate.inputs.kinds import fleet_report
from gpuvalidate.inputs.paste import replays, selection
from gpuvalidate.inputs.smi import survey
from gpuvalidate.node.access import formats, programs, resolver, root
from gpuvalidate.node.apps import distributions, gpu_code, interpreters
from gpuvalidate.node.driver import installation
from gpuvalidate.node.engines import containerd_config
from gpuvalidate.node.events import journal as event_journal
from gpuvalidate.node.kernel import build_output, dkms, module_files, records
from gpuvalidate.node.linking import elf, glibc, ldcache, loader, search, symbols
from gpuvalidate.node.logs import complaints, journal, tail
from gpuvalidate.node.network import port_settings
from gpuvalidate.node.probes import probe
from gpuvalidate.options import config, machine, table
from gpuvalidate.report.model import Report
from gpuvalidate.run import attempt
from gpuvalidate.run.engine.catalog import BUILT_IN, Catalog
from gpuvalidate.run.events import listing
from gpuvalidate.watch import gate_metrics, metrics_server
from gpuvalidate.writers import json as json_writer
from gpuvalidate.writers import prometheus

TOP = Path(__file__).parents[1]
REFERENCE = TOP / "docs/reference"
NOTICE = "<!-- scripts/make_docs.py writes this page from the source. Do not edit it. -->"

Blocks = Iterator[str]  # the headings, paragraphs and tables of a page


def pages() -> dict[str, str]:
    """Return the text of each generated file, by its path beneath docs/reference/."""
    catalog = Catalog(Settings())
    validators = [validator for validator in catalog.validators if validator.name in BUILT_IN]
    schema = json.loads(json.dumps(report_schema()), object_hook=in_one_form)
    blocks = {
        "options.md": options_page(),
        "checks.md": validators_page(validators),
        **{f"checks/{validator.name}.md": validator_page(validator) for validator in validators},
        "checks/cluster.md": cluster_page(),
        "report.md": report_page(schema),
        "metrics.md": metrics_page(),
        "api.md": api_page(),
        "limits.md": limits_page(),
    }
    texts = {name: "\n\n".join([NOTICE, *filter(None, page)]) + "\n" for name, page in blocks.items()}
    return texts | {"report.schema.json": json.dumps(schema, indent=2, sort_keys=True) + "\n"}


# Markdown


def escaped(text: str) -> str:
    """Return plain text as one line of Markdown. Flags become code, like what stands in backquotes."""
    parts = re.split(r"(`[^`]*`)", " ".join(text.split()))
    for index in range(0, len(parts), 2):
        plain = re.sub(r"[*<\[]|\b_|_\b", r"\\\g<0>", parts[index])
        parts[index] = re.sub(r"(?<![\w-])--[a-z][a-z-]*", r"`\g<0>`", plain)
    return "".join(parts)


def prose(text: str) -> str:
    """Return a docstring or a rule as Markdown, in the paragraphs that `explain` shows."""
    return "\n\n".join(map(escaped, paragraphs_of(text)))


def sentence(words: str) -> str:
    """Return a line of --help as a sentence."""
    return words[:1].upper() + words[1:].rstrip(".") + "."


def listed(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def grid(header: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    header = list(header)
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |" for line in lines)


# Options


def options_page() -> Blocks:
    yield "# Commands and options"
    yield "Each option is also [a variable and a config key](config.md). `--config FILE` names that file."
    yield "## gpuvalidate"
    yield "Check this node or container."
    plain = table.of("validate")
    yield from option_groups(plain.values())
    for command, summary in cli.COMMANDS.items():
        yield f"## gpuvalidate {command}"
        yield escaped(sentence(summary))
        yield "\n".join(arguments_of(command))
        options = table.of(command)
        shared = [name for name, option in options.items() if plain.get(name) is option]
        if len(shared) == len(plain):
            yield "It takes the options of a plain run."
        elif shared:
            yield f"It takes these options of a plain run: {listed(f'--{name}' for name in shared)}."
        yield from option_groups(option for name, option in options.items() if name not in shared)


def arguments_of(command: str) -> Iterator[str]:
    """Yield a list item for each positional argument in the command's --help."""
    with mock.patch.dict(os.environ, COLUMNS="1000"), contextlib.redirect_stdout(io.StringIO()) as output:
        cli.main([command, "--help"])
    section = output.getvalue().partition("positional arguments:\n")[2].partition("\n\n")[0]
    for name, meaning in re.findall(r"(?m)^  (\S+)((?:.|\n   )*)", section):
        yield f"- `{name}`: {escaped(meaning)}."


def option_groups(options: Iterable[Option]) -> Blocks:
    groups: dict[str, list[str]] = {}
    for option in options:
        flags = ", ".join(filter(None, [option.short, option.flag]))
        usage = f"{flags} {option.metavar}".strip()
        words = [f"{option.help}.", option.details]
        if option.default:
            words.append(f"Default: {option.default}.")
        groups.setdefault(option.heading, []).append(f"- `{usage}`: {escaped(' '.join(words))}")
    for heading, items in groups.items():
        yield f"### {escaped(sentence(heading)).rstrip('.')}"
        yield "\n".join(items)


# Checks and codes


def validators_page(validators: list) -> Blocks:
    yield "# Checks and finding codes"
    yield (
        "`gpuvalidate list` and `gpuvalidate explain CODE` print the same. `--only` and `--skip` take a validator or a"
        " check, and `--findings` takes a code."
    )
    rows = [(f"[{each.name}](checks/{each.name}.md)", escaped(each.description)) for each in validators]
    rows.append(("[cluster](checks/cluster.md)", escaped(fleet_codes.__doc__)))
    yield grid(["Validator", "What it covers"], rows)
    yield "[Proof](../explanation/proof.md) says what an optional check is, and when a skip reopens a node."
    yield f"A code's action is its usual fix in one word, for automation: {listed(get_args(findings.Action))}."


def validator_page(validator) -> Blocks:
    plugin = sys.modules[f"gpuvalidate.plugins.{validator.name.replace('-', '_')}"]
    yield f"# The `{validator.name}` validator"
    yield prose(inspect.getdoc(plugin))
    yield "This page has its [codes](#codes), and then its [checks](#checks)."
    yield "## Codes"
    yield from code_sections(code for code in validator.codes if code.name.startswith(f"{validator.name}."))
    yield "## Checks"
    for check in validator.checks:
        yield f"### Check {check.id}"
        yield prose(check.description)
        if traits := "; ".join(check_traits(check.options)):
            yield f"*({traits})*"


def check_traits(options: checks.CheckOptions) -> Iterator[str]:
    if options.scope:
        yield f"{options.scope} scope"
    if options.workload:
        yield "marker `workload`"
    if not options.required:
        yield "optional"
    if options.skip_heals:
        yield "its skip reopens a node"
    if not options.for_slurm:
        yield "not in Slurm's scripts"
    if options.expectations:
        yield f"enforces {listed(f'--{name}' for name in options.expectations)}"


def cluster_page() -> Blocks:
    yield "# The codes of `cluster` and `merge`"
    yield from code_sections(fleet_codes.CODES)


def code_sections(codes: Iterable[Code]) -> Blocks:
    for name, code in sorted({code.name: code for code in codes}.items()):
        yield f"### {name}"
        yield f"{prose(code.meaning)} Action: `{code.action}`."
        yield prose(code.rule)


# The JSON report


def in_one_form(schema: dict) -> dict:
    """Return a part of the schema without what differs between releases of msgspec."""
    if "anyOf" in schema:
        schema["anyOf"].sort(key=lambda choice: choice == {"type": "null"})
    if isinstance(schema.get("description"), str):
        schema["description"] = " ".join(schema["description"].split())
    return schema


def report_page(schema: dict) -> Blocks:
    yield "# The JSON report"
    yield (
        "`--json` writes a [Report](#report) for a node, and a [Fleet](#fleet) under `cluster` and `merge`."
        " [`report.schema.json`](report.schema.json) is the JSON Schema of both."
        " Paths are written as the node sees them."
    )
    definitions = schema["$defs"]
    for name in dict.fromkeys(["Report", "Finding", "CheckResult", "Fleet", *sorted(definitions)]):
        yield f"## {name}"
        yield prose(definitions[name].get("description", ""))
        yield "\n".join(key_item(key, value) for key, value in definitions[name]["properties"].items())


def key_item(key: str, schema: dict) -> str:
    return f"- `{key}` ({type_in_words(schema)}): {escaped(schema.get('description', ''))}".rstrip(": ")


def type_in_words(schema: dict) -> str:
    match schema:
        case {"$ref": str(reference)}:
            name = reference.rpartition("/")[2]
            return f"[{name}](#{name.lower()})"
        case {"enum": choices}:
            return listed(choice or '""' for choice in choices)
        case {"anyOf": choices}:
            return " or ".join(map(type_in_words, choices))
        case {"items": dict(item)}:
            return f"list of {type_in_words(item)}"
        case {"additionalProperties": dict(value)}:
            return f"map to {type_in_words(value)}"
    return schema.get("type", "any")


# Metrics


def metrics_page() -> Blocks:
    yield "# Metrics and alerts"
    yield "Every metric has the label `node`."
    yield (
        "The verdict and the findings are those of the last run. `watch` adds each cause that is recorded on the Node,"
        " until it is [cleared](../explanation/proof.md#only-proof-reopens-a-node), and the verdict is then `fail`."
    )
    yield "## From `watch` and `--textfile`"
    yield metric_table(prometheus.render(report_with_every_metric()))
    yield "## From `watch` alone"
    page = prometheus.Page("gpu-7")
    gate_metrics.add_watch_metrics(page, 0, 0, False, False)
    gate_metrics.add_gate_metrics(page, Record(flaws=[Flaw(code="", subject="")]))
    yield metric_table(page.text())
    yield "## Alerts"
    path = "k8s/chart/files/alerts.yaml"
    yield f"[`{path}`](../../{path}) is a plain rule file. Each alert links to its section of the runbook."
    groups = yaml.safe_load((TOP / path).read_text())["groups"]
    yield "\n".join(alert_item(rule) for group in groups for rule in group["rules"] if "alert" in rule)


def report_with_every_metric() -> Report:
    finding = dict.fromkeys(["code", "validator", "subject", "summary", "fix"], "") | {"evidence": [], "action": "wait"}
    report = {
        "node": "gpu-7",
        "verdict": "fail",
        **dict.fromkeys(["causes", "warnings", "ignored"], (finding,)),
        "measurements": [{"name": "fp32", "value": 1}],
        "inventory": {"gpus": [{"index": 0}], "host_memory": {"counters": {"uncorrectable": 0}}},
    }
    return msgspec.convert(report, Report)


def metric_table(text: str) -> str:
    rows = []
    for family in text_string_to_metric_families(text):
        first = family.samples[0]
        labels = []
        for label in sorted(first.labels.keys() - {"node"}):
            choices = list(dict.fromkeys(sample.labels[label] for sample in family.samples))
            if len(choices) > 1:
                labels.append(f"`{label}` ({', '.join(choices)})")
            else:
                labels.append(f"`{label}`")
        rows.append((f"`{first.name}`", ", ".join(labels), escaped(family.documentation)))
    return grid(["Metric", "Labels", "Value"], rows)


def alert_item(rule: dict) -> str:
    notes = rule["annotations"]
    text = f"{notes['summary']}. {notes['description']}"
    text = re.sub(r"\{\{ \$labels\.(\w+) }}", lambda found: found[1].upper(), text)
    when = rule["labels"]["severity"]
    if "for" in rule:
        when += f", after {rule['for']}"
    section = f"../how-to/runbook.md#{rule['alert'].lower()}"
    return f"- [`{rule['alert']}`]({section}) ({when}): {escaped(text)}"


# The Python API


def api_page() -> Blocks:
    yield "# The Python API"
    yield "Import these from `gpuvalidate`. [Write a check](../how-to/write-a-check.md) shows how they are used."
    constants = []
    for name in sorted(gpuvalidate.__all__, key=str.lower):
        thing = getattr(gpuvalidate, name)
        if type(thing) in (str, findings.Capability) or name == "Findings":
            constants.append(name)
            continue
        yield f"## {name}"
        if inspect.isclass(thing) and thing.__module__ in (findings.__name__, checks.__name__):
            yield f"```python\n{inspect.getsource(thing)}```"
        else:
            yield f"```text\n{inspect.getdoc(thing)}\n```"
    yield "## Constants"
    yield f"{listed(constants)}."
    yield f"```python\n{inspect.getsource(findings.Capability)}```"


# Limits


def size(limit: int) -> str:
    if limit >= 1 << 20:
        return f"{limit / (1 << 20):g} MiB"
    return f"{limit / (1 << 10):g} KiB"


def limit_table(limits: dict[str, int | str]) -> str:
    rows = []
    for what, limit in limits.items():
        if isinstance(limit, int):
            limit = f"{limit:,}"
        rows.append((what, limit))
    return grid(["What", "Limit"], rows)


def limits_page() -> Blocks:
    yield "# Limits"
    yield "## Files of the node"
    yield "A file that is past its limit counts as unreadable. A path that is too long for Linux counts as absent."
    yield limit_table(
        {
            "A value in `/proc` or `/sys`": size(root.VALUE_LIMIT),
            "A config, a CDI spec or other text": size(root.FILE_LIMIT),
            "`ld.so.cache`": size(ldcache.LIMIT),
            "`modules.dep`": size(module_files.LARGEST_INDEX),
            "DKMS's `make.log`": size(dkms.LONGEST_LOG),
            "The kernel log": size(records.LIMIT),
            "`libc.so.6` or `ld.so`": size(glibc.LIBRARY_LIMIT),
            "dpkg's `status`": size(installation.DPKG_STATUS_LIMIT),
            "A process's `maps` or `mountinfo`": size(root.PROC_TABLE_LIMIT),
            "Names in a directory, or paths that match a wildcard": root.MOST_NAMES,
            "Links in one path": resolver.MOST_LINKS,
            "Entries in one library search path, or in `LD_PRELOAD`": search.MOST_ENTRIES,
            "Libraries that one program loads": loader.MOST_OBJECTS,
            "A package's `RECORD`": size(distributions.RECORD_LIMIT),
            "Entries on Python's path": interpreters.MOST_FOLDERS,
            "Packages in an environment": distributions.MOST_PACKAGES,
            "Libraries in an environment": distributions.MOST_LIBRARIES,
            "Symbols that a library offers": symbols.MOST_OFFERED,
            "Symbols that a library needs": symbols.MOST_NAMES,
            "Pieces of GPU code in a library": gpu_code.MOST_HEADERS,
            "Files that a containerd config imports": containerd_config.MOST_FILES,
        }
    )
    yield "Past these limits, the rest is left out without an error."
    yield limit_table(
        {
            "Files that `ld.so.conf` includes": ldcache.MOST_CONFIGS,
            "Entries in one table of an ELF file": elf.MOST_ENTRIES,
            "The end of a pod's log, or of a service's with its last rotated one": size(tail.LIMIT),
            "The journal's last entries, of NVIDIA's services and again of slurmd": journal.MOST_ENTRIES,
            "Kinds of error line about one device in one log": complaints.MOST_KINDS,
            "Events in one report": listing.MOST_EVENTS,
            "The kernel's entries in the journal of the boot before": event_journal.MOST_KERNEL_ENTRIES,
            "Lines of a failed build's log": build_output.MOST_LINES,
            "Partition keys of a port": port_settings.MOST_KEYS,
            "A program's output": size(programs.OUTPUT_LIMIT),
            "A compressed module; past it, a smaller one tells the version": size(module_files.LARGEST_COMPRESSED),
            "The history; what would expire first is dropped": size(stored.SIZE_LIMIT),
        }
    )
    yield "## Your input"
    yield "An input that is past its limit is refused with exit status 2. A size holds both packed and unpacked."
    yield limit_table(
        {
            "The config file": size(config.LIMIT),
            "One option's value": size(values.LONGEST_TEXT),
            "Characters in a path": resolver.LONGEST_PATH,
            "Days in a duration": values.LONGEST // values.SECONDS["d"],
            "Workers of `-n`": machine.MOST_WORKERS,
            "A capture, or one node's JSON report": size(json_writer.LIMIT),
            "JSON values in one of those": json_writer.MOST_VALUES,
            "The output of `nvidia-smi -q`": size(survey.LIMIT),
            "A bug report, pasted text, or one file for `merge` or in an archive": size(reading.LOG_LIMIT),
            "Hosts in pasted text": replays.MOST_HOSTS,
            "Files in a directory or an archive": archive_formats.MOST_FILES,
            "What those unpack to": f"{members.MOST_GROWTH} times their size, but from {size(members.ALWAYS_UNPACKED)}"
            f" to {size(members.MOST_UNPACKED)}",
            "An archive from a pipe": size(reading.PIPED_ARCHIVE_LIMIT),
            "A fleet's report": size(fleet_report.KIND.limit),
            "Nodes in one file": node_reports.MOST_NODES,
        }
    )
    yield (
        f"Of pasted text, the last {selection.LAST_LINES:,} lines or {size(selection.LAST_BYTES)} are read whole."
        f" Before that, for each word such as NVRM, the newest {selection.NEWEST_OF_A_WORD:,} lines are read, and one"
        f" each of {selection.SHAPES_OF_A_WORD:,} older kinds."
    )
    yield "## YAML and TOML"
    yield "These hold for the node's files and for your config. A file that is past one is not valid."
    yield limit_table(
        {
            "Levels of YAML": formats.DEEPEST_YAML,
            "YAML values, with aliases expanded": formats.MOST_YAML_VALUES,
            "Characters of a YAML text that count as one value": formats.CHARACTERS_PER_VALUE,
            "TOML keys and tables": formats.MOST_TOML_KEYS,
            "Parts of a dotted TOML key": formats.MOST_KEY_PARTS,
            "Characters in a number": formats.LONGEST_NUMBER,
        }
    )
    yield "## Time"
    yield grid(
        ["What", "Limit", "Then"],
        [
            ("A call to the driver", "`--probe-timeout`", "The hang is a finding"),
            ("All calls of one probe", f"{probe.SLOW_CALLS} times `--probe-timeout`", "The same"),
            (
                "A program, or one read",
                "`--probe-timeout`",
                "Its checks are undecided. Under `-n`, a read has only its check's limit",
            ),
            (
                "Loading a validator, or a check that is no `workload`",
                f"{attempt.PROBES_IN_A_STEP} times `--probe-timeout`, plus {attempt.STEP_SECONDS} s",
                "It is undecided, and the others still run",
            ),
            ("The whole run", "`--timeout`", "It reports what it knows"),
            (
                "Opening the config or a file to replay, except a pipe; writing a report",
                f"{signals.BLOCK_LIMIT} s, or {signals.GRACE_SECONDS} s after SIGTERM",
                "It exits without a pass",
            ),
            (
                "A client of `watch` that sends nothing",
                f"{metrics_server.CLIENT_SECONDS} s, or at once with over {metrics_server.MOST_CLIENTS} clients",
                "Its connection is closed",
            ),
        ],
    )


if __name__ == "__main__":
    for name, text in pages().items():
        (REFERENCE / name).parent.mkdir(exist_ok=True)
        (REFERENCE / name).write_text(text)
