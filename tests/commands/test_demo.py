"""gpuvalidate demo, and the captures behind it."""

import gzip
import os
from pathlib import Path

import pytest

from gpuvalidate.commands import demo
from tests.support.command import run_installed, run_main

CAUSES = {
    "healthy": [],
    "nested": ["driver.libraries-off-path", "driver.program-damaged"],
    "jail": ["driver.empty-library-wins"],
    "reboot": ["toolkit.reboot-deadlock"],
    "libc": ["glibc.libc-shadowed"],
    "flatcar": ["devchar.links-missing"],
    "pytorch": ["app.driver-too-old"],
}


@pytest.mark.parametrize("name", demo.STORIES)
def test_a_stored_capture_gives_its_causes_with_nothing_undecided(name):
    report = demo.replay(name)
    gaps = [*report.problems, *(check.reason for check in report.checks if check.unchecked)]
    assert gaps == [], "if a check reads a new fact, run: python scripts/make_demo.py"
    assert (sorted(cause.code for cause in report.causes), report.warnings) == (CAUSES[name], [])
    assert b"/tmp/" not in gzip.decompress(Path(demo.capture_path(name)).read_bytes())


def test_it_shows_every_node_as_simulated_whatever_the_environment_says(tmp_path):
    variables = {"GPUVALIDATE_CONFIG": "/none", "GPUVALIDATE_SKIP": "driver", "GPUVALIDATE_JSON": "report.json"}
    outcome = run_installed("demo", cwd=tmp_path, env=variables | {"PATH": "", "NVIDIA_VISIBLE_DEVICES": "void"})
    assert (outcome.status, outcome.log, os.listdir(tmp_path)) == (0, "", []), outcome
    assert outcome.text.count("(simulated)") == len(CAUSES)
    assert all(f"[{code}" in outcome.text for codes in CAUSES.values() for code in codes), outcome


def test_the_tesla_p4_gets_its_answer():
    outcome = run_main("demo", "libc")
    assert (outcome.status, outcome.text.count("(simulated)")) == (0, 1)
    assert "Tesla P4: can be shared by time-slicing, and the slice's length cannot be set" in outcome.text


def test_the_fleet_has_one_straggler_and_its_hint_works(tmp_path):
    outcome = run_main("demo", "fleet")
    assert (outcome.status, "made-up figures" in outcome.text) == (0, True), outcome
    assert (outcome.text.count("where its peers show"), "| gpu-6, gpu 0000:" in outcome.text) == (1, True), outcome
    assert run_main("merge", demo.capture_path("fleet"), "--html", tmp_path / "page").status == 0
    assert (tmp_path / "page").read_text().count("<circle") == 1


def test_an_unknown_name_gets_the_nearest():
    outcome = run_main("demo", "jial")
    assert (outcome.status, "did you mean 'jail'" in outcome.log) == (2, True), outcome
