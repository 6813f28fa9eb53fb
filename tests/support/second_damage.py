"""The sweep for one rule: more damage never turns a failure into a silent pass.

Every failing twin gets a few seeded damages, one at a time, among the files that its failing checks read:

    pytest -m e2e -k damaged tests/suites

SWEEP_SEED draws other damages, and SWEEP_SIZE says how many for each twin.
"""

import contextlib
import os
import random
import re
from collections import Counter

from tests.support.command import validate
from tests.support.damages import DAMAGES, damaged, modes_enforced

CRASH = re.compile("Traceback|itself failed|internal error")


def silent_passes(node, args, size=None):
    """Return a line for each drawn damage after which this failing node passes without a word, or we crash."""
    before = validate(node, *args)
    assert before.status == 1, before
    # The failing checks alone run much quicker. Only where they stop failing is the whole run needed.
    failing = [check["id"] for check in before.report["checks"] if check["status"] == "failed"]
    narrow = [*args, "--only", ",".join(failing or before.causes[0]["explains"][:1])]
    choices = _choices(node, validate(node, *narrow, "--log-level=debug").log, before)

    wrong = []
    for path, damage in _draw(choices, before, size or int(os.environ.get("SWEEP_SIZE", "3"))):
        with damaged(damage, path, node.root.parent / "aside"), _as_needed_for(damage):
            after = validate(node, *narrow)
            if after.status != 1:
                after = validate(node, *args)
        if problem := _problem(before, after):
            wrong.append(f"{before.codes[0]}, then {path.removeprefix(str(node.root))} {damage}: {problem}")
    return wrong


def _choices(node, log, before):
    """Return each (path, damage) that does not simply remove the fault."""
    findings = str([(cause["summary"], cause["evidence"], cause["fix"]) for cause in before.causes])
    choices = set()
    for shown in set(re.findall(r"debug +(?:read|list) (/\S+)", log)):
        if not (path := _local(node, shown.removesuffix("/*"))):
            continue
        # To delete or overwrite the faulty file cures the node, and the kernel's files only ever refuse a reader.
        if os.path.isdir(path) or os.path.basename(shown) in findings or shown.startswith(("/proc/", "/sys/", "/dev/")):
            choices.add((path, "forbidden"))
        else:
            choices.update((path, damage) for damage in DAMAGES)
    return sorted(choices)


def _local(node, shown):
    """Return the file or directory that the log means, if it lies inside one of the test's roots."""
    roots = f"{node.root.parent}/"
    path = os.path.realpath(shown if shown.startswith(roots) else node / shown)
    if path.startswith(roots) and path != str(node.root) and (os.path.isfile(path) or os.path.isdir(path)):
        return path
    return None


def _draw(choices, before, size):
    """Return `size` choices: one for each path before any path gets a second, and the many libraries last."""
    seeded = random.Random(f"{os.environ.get('SWEEP_SEED', '0')} {before.codes} {len(choices)}")
    turns, ranked = Counter(), []
    for path, damage in seeded.sample(choices, len(choices)):
        ranked.append(((turns[path], ".so" in os.path.basename(path)), (path, damage)))
        turns[path] += 1
    ranked.sort(key=lambda entry: entry[0])
    return [choice for _, choice in ranked[:size]]


def _as_needed_for(damage):
    if damage == "forbidden":
        return modes_enforced()
    return contextlib.nullcontext()


def _problem(before, after):
    if not after.report or CRASH.search(after.text + after.log):
        return f"crashed: {after}"
    if after.status == 0 and _admissions(after) <= _admissions(before):
        return "passed without a word"
    return None


def _admissions(outcome):
    """Return the warnings, and the checks that are listed as not checked."""
    return {*outcome.warning_codes, *(check["id"] for check in outcome.report["checks"] if check["unchecked"])}
