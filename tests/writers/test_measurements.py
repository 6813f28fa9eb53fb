"""A node's measurements and counters, in every format."""

from xml.etree import ElementTree

from prometheus_client.parser import text_string_to_metric_families

from gpuvalidate.report.model import Measurement
from gpuvalidate.writers import html, junit, prometheus, terminal
from tests.fleet.test_merge import save
from tests.support.command import run_main
from tests.support.measured import nodes, scale, subject

HOSTILE = '\x1b[2J<b>"\n\udc80'


def measured_node():
    (report,) = nodes(1, gpus=2, noise=0)
    report.measurements.append(Measurement(name="all-reduce", subject="node", value=123.456, unit="GB/s"))
    return report


def samples(report, metric):
    families = text_string_to_metric_families(prometheus.render(report))
    return [(each.labels, each.value) for family in families for each in family.samples if each.name == metric]


def test_the_terminal_has_a_table_that_fits():
    report = measured_node()
    rows = [line.split() for line in terminal.render(report).splitlines()]
    assert ["host-to-device", "memory-bandwidth"] in rows
    assert [*subject(1).split(), "50", "2000"] in rows and ["node", "123.5"] in rows
    narrow = terminal.render(report, terminal.Style(width=40)).splitlines()
    assert max(map(len, narrow)) <= 40 and [*subject(1).split(), "2000"] in [line.split() for line in narrow]


def test_the_tables_say_when_the_load_test_is_not_calibrated():
    report = measured_node()
    for calibrated in (True, False):
        report.inventory["load_test"] = {"calibrated": calibrated}
        for page in (terminal.render(report), html.render(report)):
            assert ("123.5" in page, "not yet calibrated" in page) == (True, not calibrated)


def test_junit_has_a_property_for_each():
    found = ElementTree.fromstring(junit.render(measured_node())).findall(".//property")
    assert len(found) == 5
    assert found[-1].attrib == {"name": "all-reduce, node, GB/s", "value": "123.456"}


def test_the_metrics_have_measurements_and_counters():
    report = measured_node()
    report.inventory["gpus"][1]["counters"] = {"pcie_replays": 150, "unknown": None}
    report.inventory["adapters"][1]["address"] = "0000:c1:00.0"
    labels = {"node": "gpu-0", "name": "all-reduce", "subject": "node", "unit": "GB/s"}
    assert samples(report, "gpuvalidate_measurement")[-1] == (labels, 123.456)
    counters = samples(report, "gpuvalidate_hardware_counter")
    assert [(labels["counter"], labels["subject"], value) for labels, value in counters] == [
        ("pcie_replays", subject(1), 150),
        ("link_downed", "port mlx5_0/1", 0),
        ("link_downed", "port 0000:c1:00.0/1", 0),
    ]


def test_their_names_stay_text():
    report = measured_node()
    report.measurements = [Measurement(name=HOSTILE, subject=HOSTILE, value=1, unit=HOSTILE)] * 2
    assert "\x1b" not in terminal.render(report) and "<b>&quot;" not in html.render(report)
    assert len(ElementTree.fromstring(junit.render(report)).findall(".//property")) == 1
    assert len(samples(report, "gpuvalidate_measurement")) == 1


def test_diff_shows_a_real_change_and_not_the_noise(tmp_path):
    before, after = nodes(2)
    after.inventory["adapters"][0]["ports"][0]["counters"]["link_downed"] = 3
    files = [save(tmp_path, before, after) / f"{number}.json" for number in (0, 1)]
    assert (run_main("diff", *files).status, run_main("diff", *files, "--all").status) == (0, 1)
    before, after = nodes(2, noise=0)
    scale(after, 3, 0.8)
    save(tmp_path, before, after)
    assert f"host-to-device {subject(3)}: 50 GB/s -> 40 GB/s (-20.0%)" in run_main("diff", *files).text
