"""Parse nvidia-smi's text or XML into one kind of tree, with a `gpu` element for each GPU."""

import itertools
import re
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element, ParseError, SubElement, XMLPullParser

from gpuvalidate.node.access.facts import Malformed

ADDRESS = r"[0-9A-Fa-f]{4,8}:[0-9A-Fa-f]{2}:[0-9A-Fa-f]{2}\.\d"
GPU_HEADING = re.compile(rf"GPU ({ADDRESS})")
PART_OF_A_HEADING = re.compile(r"G|GP|GPU( [0-9A-Fa-f:.]*)?")
XML_START, XML_END = "<nvidia_smi_log", "</nvidia_smi_log>"
# A process's name is its command line, which nvidia-smi does not always escape. No check reads it.
PROCESS_NAME = re.compile(r"<process_name>.*?(</process_name>|\Z)", re.DOTALL)
# The keys and values that the list of processes can end with.
LAST_PROCESS_KEYS = ("processes", "used_gpu_memory")
LAST_PROCESS_VALUE = re.compile(
    r"None|N/A|\d+ MiB|Not available.*|Unknown Error|Insufficient Permissions|GPU is lost|GPU requires reset"
)
# Values that are no first part of another, so that they count on a last line without its line end.
WHOLE_VALUE = re.compile(
    r"Yes|Active|Enabled|Unlicensed( \(\w+\))?|[\d.]+ [WC]|Unknown Error|GPU is lost|GPU requires reset"
)
JOINED = "it holds the output of several runs of nvidia-smi; give each as a file of its own"
RESHAPED = "its lines have lost their indentation or gained a prefix; give the output as nvidia-smi printed it"


class ParsedOutput(NamedTuple):
    tree: Element  # of a last GPU that is cut short, it holds the lines that are whole
    whole: bool


def parse(text: str) -> ParsedOutput:
    """The tree of either form. Raises Malformed."""
    if "nvidia_smi_log" in text:
        return parse_xml(text)
    return parse_text(text)


def parse_xml(text: str) -> ParsedOutput:
    """The XML's tree. Raises Malformed. The DOCTYPE is never parsed, so nothing is expanded or fetched."""
    if "<!ENTITY" in text:
        raise Malformed("it declares XML entities, which nvidia-smi never does")
    if text.count(XML_START) > 1 or "=NVSMI LOG=" in text:
        raise Malformed(JOINED)
    _, start, rest = text.partition(XML_START)
    body, end, _ = rest.partition(XML_END)
    try:
        tree = _finished_part(start + PROCESS_NAME.sub("", body) + end)
    except ParseError as error:
        raise Malformed(f"it is not valid XML: {error}") from None
    return ParsedOutput(tree, whole=bool(end))


def _finished_part(xml: str) -> Element:
    """The root element, without the values that lack their end tag."""
    parser: Any = XMLPullParser(events=("start", "end"))
    parser.feed(xml)
    unfinished: list[Element] = []
    tree = Element("nvidia_smi_log")
    for position, (event, element) in enumerate(parser.read_events()):
        if position == 0:
            tree = element
        if event == "start":
            unfinished.append(element)
        else:
            unfinished.pop()
    _drop_if_empty(unfinished)
    return tree


def _drop_if_empty(path: list[Element]) -> None:
    """Remove the last of these nested elements, and each section around it that is then empty. The root stays."""
    for parent, element in reversed(list(itertools.pairwise(path))):
        if not len(element):
            parent.remove(element)


def parse_text(text: str) -> ParsedOutput:
    """The text's tree. Raises Malformed."""
    if text.count("=NVSMI LOG=") > 1:
        raise Malformed(JOINED)
    tree = _indented_tree(text)
    gpus = tree.findall("gpu")
    if any(map(_is_flat, gpus)) or ("Product Name  " in text and tree.find("gpu/product_name") is None):
        raise Malformed(RESHAPED)
    if gpus and not _last_is_finished(gpus, _ends_with_blank_line(text)):
        _drop_the_cut_line(tree, has_line_end=text.rstrip(" ").endswith("\n"))
        return ParsedOutput(tree, whole=False)
    return ParsedOutput(tree, whole=not _stops_between_gpus(text, len(gpus), tree.findtext("attached_gpus")))


def _drop_the_cut_line(tree: Element, has_line_end: bool) -> None:
    """Remove the last line, unless it has a value that is known to be whole."""
    path = [tree]
    while len(path[-1]):
        path.append(path[-1][-1])
    value = path[-1].text
    if not value or not (has_line_end or WHOLE_VALUE.fullmatch(value)):
        _drop_if_empty(path)


def _indented_tree(text: str) -> Element:
    """Each line becomes an element, named by its key in lower case with `_`."""
    tree = Element("nvidia_smi_log")
    parents = [(-1, tree)]  # the lines that a deeper line would belong to, each with its indent
    for line in filter(str.strip, text.splitlines()):
        indent = len(line) - len(line.lstrip())
        if not indent and " :" not in line and not GPU_HEADING.match(line):
            continue  # a banner, a warning or an error
        while parents[-1][0] >= indent:
            parents.pop()
        parents.append((indent, _add_line(parents[-1][1], line.strip())))
    return tree


def _is_flat(gpu: Element) -> bool:
    """Whether it has headings with no line under any of them, as when a web page has collapsed the spaces."""
    has_a_heading = any(line.text is None for line in gpu[:-1])  # the last may be cut short
    return has_a_heading and gpu.find("*/*") is None


def _ends_with_blank_line(text: str) -> bool:
    """Whether the text ends with a blank line.

    nvidia-smi ends each GPU with one, but an editor or a shell may remove the last.
    """
    return text.rstrip(" ").endswith("\n\n")


def _stops_between_gpus(text: str, listed: int, attached: str | None) -> bool:
    """Whether GPUs are missing because the text is cut, and not because -i chose some."""
    if attached in (None, str(listed)):
        return False
    if PART_OF_A_HEADING.fullmatch(text.rstrip().rpartition("\n")[2]):
        return True
    return listed > 1 and not _ends_with_blank_line(text)


def _add_line(parent: Element, line: str) -> Element:
    """Add one line of the text under `parent`, and return its element."""
    if heading := GPU_HEADING.match(line):
        return SubElement(parent, "gpu", id=heading[1])
    key, colon, value = line.partition(" :")
    element = SubElement(parent, "_".join(re.findall(r"[a-z0-9]+", key.lower())))
    if colon:
        element.text = value.strip()
    return element


def _last_is_finished(gpus: list[Element], ends_with_blank_line: bool) -> bool:
    """Whether the text holds all of its last GPU. It has no end mark, but the processes come last or nearly."""
    gpu = gpus[-1]
    if not len(gpu):
        return False
    last_line = list(gpu.iter())[-1]
    if gpu.find("product_name") is None:  # -d chose some sections
        return ends_with_blank_line or (_last_is_like_the_first(gpus) and bool(last_line.text))
    if gpu.find("processes") is None:
        return False
    if gpu[-1].tag == "processes" and not ends_with_blank_line:
        return last_line.tag in LAST_PROCESS_KEYS and bool(LAST_PROCESS_VALUE.fullmatch(last_line.text or ""))
    return bool(last_line.text)


def _last_is_like_the_first(gpus: list[Element]) -> bool:
    return len(gpus) > 1 and [line.tag for line in gpus[-1].iter()] == [line.tag for line in gpus[0].iter()]
