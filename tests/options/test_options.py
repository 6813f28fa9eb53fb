"""Flags, variables and the config file."""

import json
import os
import re

import pytest

from gpuvalidate import options
from gpuvalidate.api import values
from gpuvalidate.api.option import declared, variable_of
from gpuvalidate.cli import COMMANDS
from gpuvalidate.commands.shared.preparing import run_settings
from gpuvalidate.errors import UsageError
from gpuvalidate.options import table
from gpuvalidate.options.sources import misspelt_variables
from tests.support.command import run_main


def sources(options_table, *arguments, **environ):
    parser = options.Parser("test", "")
    parser.add_options(options_table)
    return options.Sources(parser.parse_args([str(word) for word in arguments]), environ)


def settings(*arguments, **environ):
    return run_settings(sources(table.RUN, *arguments, **environ))


@pytest.mark.parametrize("struct", table.TAKEN_BY)
def test_every_setting_is_an_option(struct):
    origins = {"flags", "configured", "config_file"}
    assert {option.field for option in declared(struct).values()} == set(struct.__struct_fields__) - origins


def test_an_option_names_only_real_commands_and_none_has_two_of_one_name():
    assert {command for option in table.ALL for command in option.also} <= COMMANDS.keys()
    for command in ("validate", *COMMANDS):
        names = [name for struct in table.TAKEN_BY for name in table.of(command, struct)]
        assert len(names) == len(set(names)), command


def test_the_help_shows_the_defaults_of_the_fields():
    shown = " ".join(run_main("watch", "--help").text.split())
    assert "between runs (default: 1m)" in shown
    assert "at least one (default: 10%)" in shown
    assert "--publish, --no-publish set the node condition GPUValidated, with an event for each change --taint" in shown


def test_a_capture_keeps_no_option_that_writes_or_runs_anything():
    kept = [option for option in table.ALL if option.kept]
    assert [option.name for option in kept if option.writer or option.changes_node] == []
    assert {"site", "check-dirs", "kubeconfig", "state-dir", "replay"}.isdisjoint(option.name for option in kept)


def test_a_run_knows_which_options_were_typed():
    assert settings("--no-fix", "--expect-gpus=8", GPUVALIDATE_WAIT="1s").flags == ("expect-gpus", "fix")


def test_one_config_serves_every_command(tmp_path):
    (file := tmp_path / "c.yaml").write_text("skip: cuda\ninterval: 5m\ntaint: true\nimage: x:1\nexpect-nodes: 2\n")
    watch, cluster = table.of("watch"), table.of("cluster")
    assert settings("--config", file).skip == ("cuda",)
    assert sources(watch, "--config", file).read(watch) == {"interval": 300, "taint": True, "skip": ("cuda",)}
    assert sources(cluster, "--config", file, "--no-taint").read(cluster) == {
        "image": "x:1",
        "expect_nodes": 2,
        "taint": False,
    }
    assert run_main("list", "--config", file).status == 0
    (report := tmp_path / "a.json").write_text(json.dumps({"schema": 1, "node": "a", "verdict": "pass"}))
    merged = run_main("merge", report, "--config", file)
    assert (merged.status, "not the 2 expected" in merged.text) == (1, True), merged


def test_cluster_says_which_keys_the_nodes_do_not_get(tmp_path):
    (file := tmp_path / "c.yaml").write_text("image: x:1\nexpect-gpus: 8\nkubeconfig: /no/such\n")
    warning = f"the nodes do not get these keys of {file}: expect-gpus;"
    assert warning in run_main("cluster", "--config", file).log
    assert warning not in run_main("cluster", "--config", file, "--config-map=nodes").log


def test_a_wrong_value_for_another_command_is_left_to_it():
    assert settings(GPUVALIDATE_INTERVAL="soon", GPUVALIDATE_WAIT="1s").wait == 1


@pytest.mark.parametrize(
    ("variable", "value", "said"),
    [("TAINT", "true", "need --node-name"), ("INTERVAL", "soon", "GPUVALIDATE_INTERVAL: expected a duration")],
)
def test_watch_reads_its_variables(monkeypatch, variable, value, said):
    monkeypatch.setenv(f"GPUVALIDATE_{variable}", value)
    outcome = run_main("watch", "--listen=127.0.0.1:0")
    assert (outcome.status, said in outcome.log) == (2, True), outcome


def test_no_option_has_the_name_of_a_variable_that_kubernetes_sets_for_a_service():
    of_a_service = re.compile(r"_(PORT(_\d+_\w+)?|SERVICE_HOST|SERVICE_PORT(_\w+)?)$")
    assert [name for name in table.ALL_NAMES if of_a_service.search(variable_of(name))] == []
    suffixes = ["PORT", "PORT_9405_TCP", "SERVICE_HOST", "SERVICE_PORT", "SERVICE_PORT_METRICS", "WATCH_PORT"]
    assert misspelt_variables({f"GPUVALIDATE_{suffix}": "tcp://10.0.0.1:9405" for suffix in suffixes}) == {}


def test_a_config_may_be_a_pipe(tmp_path):
    reader, writer = os.pipe()
    os.write(writer, b"skip: [devchr]\n")
    os.close(writer)
    outcome = run_main("--config", f"/dev/fd/{reader}")
    os.close(reader)
    assert (outcome.status, "did you mean 'devchar'?" in outcome.log) == (2, True), outcome


def test_a_flag_beats_a_variable_which_beats_the_file(tmp_path):
    (file := tmp_path / "c.yaml").write_text("wait: 1s\nexpect-gpus: 1\nlog-level: info\nfix: true\n")
    given = settings(
        "--wait=3s", "--no-fix", GPUVALIDATE_CONFIG=str(file), GPUVALIDATE_WAIT="2s", GPUVALIDATE_EXPECT_GPUS="2"
    )
    assert (given.wait, given.expect_gpus, given.log_level, given.fix, given.probe_timeout) == (3, 2, "info", False, 60)


def test_a_misspelt_variable_is_noticed_but_a_services_is_not():
    environ = dict.fromkeys(
        ["GPUVALIDATE_EXPECT_GPU", "GPUVALIDATE_WAIT", "GPUVALIDATE_PORT", "GPUVALIDATE_IMAGE"], "1"
    )
    assert misspelt_variables(environ) == {"GPUVALIDATE_EXPECT_GPU": "GPUVALIDATE_EXPECT_GPUS"}


@pytest.mark.parametrize(
    ("arguments", "seconds"),
    [("", 600), ("--wait=1m", 660), ("--load-test=10m", 1260), ("--load-test=10m --timeout=5s", 5)],
)
def test_the_default_time_limit_leaves_room_for_the_wait_and_the_load_test(arguments, seconds):
    assert settings(*arguments.split()).run_limit == seconds


def test_lists_repeat_and_take_commas():
    assert settings("--skip", "cuda,Device_Plugin", "--skip", "glibc").skip == ("cuda", "device-plugin", "glibc")
    assert settings("--container-root", "/a,b", "--container-root", "/c").container_root == ("/a,b", "/c")


def test_scope_is_container_inside_one_unless_the_node_is_mounted():
    assert settings(container="podman").scope == "container"
    assert settings("--host-root", "/host", container="podman").scope == "node"


YAML = """skip: [devchar, glibc]
cuda-version: 12.10
expect-driver: 535.104
fix: true
findings:
  driver.shared-jail: fail
"""
TOML = """skip = ["devchar", "glibc"]
cuda-version = 12.10
expect-driver = 535.104
fix = true
[findings]
driver.shared-jail = "fail"
"""
SAVED = {
    "yaml": YAML.encode(),
    "toml": TOML.encode(),
    "yaml-bom-crlf": YAML.replace("\n", "\r\n").encode("utf-8-sig"),
    "toml-bom-crlf": TOML.replace("\n", "\r\n").encode("utf-8-sig"),
    "yaml-utf16": YAML.encode("utf-16"),
    "yaml-restyled": b"---\n# ours\nFINDINGS: {'Driver.Shared_Jail': Fail}\nFix: 'yes'\nexpect_driver: \"535.104\"\n"
    b"CUDA_VERSION: '12.10'  # pinned\nskip: devchar, glibc\nwait:\n",
    "json": b'{"skip": ["devchar", "glibc"], "cuda-version": 12.10, "expect-driver": "535.104", "fix": true,'
    b' "findings": {"driver.shared-jail": "fail"}}',
}


@pytest.mark.parametrize("form", SAVED)
@pytest.mark.parametrize("named", [True, False])
def test_a_config_reads_the_same_however_it_was_saved(tmp_path, form, named):
    (file := tmp_path / (f"c.{form[:4].upper()}" if named else "config")).write_bytes(SAVED[form])
    given = settings("--config", file)
    assert (given.skip, given.cuda_version, given.expect_driver) == (("devchar", "glibc"), "12.10", "535.104")
    assert (given.fix, given.findings) == (True, {"driver.shared-jail": "fail"})


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("c.yaml", "wait: 1s\nskipp: cuda\n", "c.yaml:2: unknown key 'skipp'; did you mean 'skip'?"),
        (
            "c.toml",
            'wait = "1s"\n\nlog-levl = "debug"\n',
            "c.toml:3: unknown key 'log-levl'; did you mean 'log-level'?",
        ),
        ("c.yaml", "wait: 1s\nskip: [a\nfix: true\n", "c.yaml:3: not valid YAML"),
        ("c.toml", "fix = true\nwait = 1s\n", "c.toml:2: not valid TOML"),
        ("c.yaml", "fix: true\nwait: soon\n", "c.yaml:2: wait: expected a duration"),
        ("c.yaml", "skip: cuda\nskip: glibc\n", "repeats a key"),
        ("c.yaml", "log-level: info\nlog_level: debug\n", "c.yaml:2: log-level is set twice"),
        ("c.yaml", "findings:\n\ta.b: warn\n", "c.yaml:2: not valid YAML at line 2: a tab; indent with spaces"),
        ("c.yaml", "- skip\n", "c.yaml:1: expected option names"),
        ("c.yaml", "findings: {driver.shared-jale: warn}", "did you mean 'driver.shared-jail'?"),
        ("c.yaml", "skip: " + "[" * 5000, "nest"),
        ("c.yaml", "#" * (1 << 20) + "\n", "larger than 1 MiB"),
    ],
    ids=lambda value: value[:30],
)
def test_a_broken_config_exits_2_and_says_where(tmp_path, name, content, said):
    (tmp_path / name).write_text(content)
    outcome = run_main("--config", tmp_path / name)
    assert (outcome.status, outcome.text, outcome.log.count("\n")) == (2, "", 1)
    assert said in outcome.log


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("--skip devchr", "did you mean 'devchar'?"),
        ("--only driver.libraris", "did you mean 'driver.libraries'?"),
        ("--log-levl debug", "did you mean '--log-level'?"),
        ("--log-level debg", "did you mean 'debug'?"),
        ("-m cudaa", "unknown marker 'cudaa'; did you mean 'cuda'?"),
        ("-k (", "Wrong expression passed to '-k'"),
        ("lst", "did you mean 'list'?"),
        ("explain driver.stub-win", "did you mean 'driver.stub-wins'?"),
        ("--host-root /no/such", "/no/such is not a directory"),
        ("--config /no/such.yaml", "cannot read the config /no/such.yaml"),
        ("--json /no/such/report.json", "cannot write /no/such/report.json"),
        ("--json - --junit-xml -", "both write to stdout"),
        ("--probe-timeout 0", "more than zero"),
        ("--expect-gpus -1", "--expect-gpus"),
        ("-n 1000", "at most 32"),
    ],
)
def test_wrong_usage_exits_2_with_one_line(arguments, said):
    outcome = run_main(*arguments.split())
    assert (outcome.status, outcome.text, outcome.log.count("\n")) == (2, "", 1), outcome
    assert said in outcome.log


@pytest.mark.parametrize(
    ("text", "seconds"), [("90", 90), ("1.5s", 1.5), ("500ms", 0.5), ("1h30m", 5400), ("5 M", 300)]
)
def test_durations(text, seconds):
    assert values.duration(text) == seconds


@pytest.mark.parametrize("text", ["", "-1", "nan", "inf", "1e9", "5x", "m", "400d"])
def test_what_is_no_duration(text):
    with pytest.raises(UsageError):
        values.duration(text)


def test_a_flag_that_lost_its_value_leaves_no_old_pass(tmp_path):
    """As when the variable in `--expect-gpus $N` is empty."""
    (file := tmp_path / "r.json").write_text('{"schema": 1, "node": "a", "verdict": "pass"}')
    assert run_main("--expect-gpus", "--json", file).status == 2
    assert '"verdict": "undecided"' in file.read_text()


@pytest.mark.parametrize("command", [[], ["diff"]])
def test_help_is_also_a_command(command):
    outcome = run_main("help", *command)
    assert (outcome.status, outcome.text) == (0, run_main(*command, "--help").text)
