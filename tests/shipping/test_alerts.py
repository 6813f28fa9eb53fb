"""The alerts and the dashboard, as files and as the chart renders them. tests/watch has them in a real Prometheus."""

import json
import re
from pathlib import Path

import pytest
import yaml

from tests.shipping.test_manifests import chart, objects, tool
from tests.support.daemons import promtool

HERE = Path(__file__).parent
PROJECT = HERE.parents[1]
FILES = PROJECT / "k8s/chart/files"
RULES = ("watch.enabled=true", "watch.prometheusRule.enabled=true")
DASHBOARD = ("watch.enabled=true", "watch.dashboard.enabled=true")


def links(rules):
    alerts = [rule for group in rules["groups"] for rule in group["rules"] if "alert" in rule]
    return {rule["alert"]: rule["annotations"]["runbook_url"] for rule in alerts}


def test_promtool_accepts_the_rules():
    status, said = promtool("check", "rules", FILES / "alerts.yaml")
    assert status == 0, said


def test_each_alert_fires_on_its_node_and_on_no_other():
    status, said = promtool("test", "rules", HERE / "alerts_test.yaml")
    assert status == 0, said


def test_each_alert_links_to_its_own_section_of_the_runbook():
    page = "docs/how-to/runbook.md"
    sections = re.findall(r"(?m)^## (Gpu\w+)$", (PROJECT / page).read_text())
    rules = yaml.safe_load((FILES / "alerts.yaml").read_text())
    assert links(rules) == {alert: f"{page}#{alert.lower()}" for alert in sections}


@pytest.mark.parametrize("given", ["https://example.com/a?b&c: $1", "https://example.com/a?b&c: $1#top"])
def test_the_runbooks_address_is_a_value(given):
    rules = chart(*RULES, f"watch.prometheusRule.runbookUrl={given}")["PrometheusRule", "gpuvalidate-watch"]["spec"]
    assert links(rules) == {alert: f"https://example.com/a?b&c: $1#{alert.lower()}" for alert in links(rules)}


@pytest.mark.parametrize("release", ["gpuvalidate", "site", "x" * 50])
def test_the_rules_know_the_watchers_of_a_release_with_any_name(release):
    values = (f"--set={value}" for value in (*RULES, "watch.podMonitor.enabled=true"))
    rendered = objects(tool("helm"), "template", release, FILES.parent, "-n", "ops", *values)
    by_kind = {kind: each for (kind, _), each in rendered.items()}
    [down] = (rule for rule in by_kind["PrometheusRule"]["spec"]["groups"][0]["rules"] if "kube_pod" in rule["expr"])
    patterns = dict(re.findall(r'(\w+)=~"(.*?)"', down["expr"]))
    assert re.fullmatch(patterns["job"], f"ops/{by_kind['PodMonitor']['metadata']['name']}")
    assert re.fullmatch(patterns["created_by_name"], by_kind["DaemonSet"]["metadata"]["name"])
    [endpoint] = by_kind["PodMonitor"]["spec"]["podMetricsEndpoints"]
    assert (endpoint["honorLabels"], endpoint["relabelings"][0]["targetLabel"]) == (True, "node")


@pytest.mark.parametrize("values", [[], ["watch.dashboard.labels=null"]], ids=["defaults", "reused values"])
def test_grafanas_sidecar_finds_the_dashboard(values):
    rendered = chart(*DASHBOARD, "watch.dashboard.annotations.grafana_folder=GPUs", *values)
    config_map = rendered["ConfigMap", "gpuvalidate-dashboard"]
    assert config_map["metadata"]["labels"]["grafana_dashboard"] == "1"
    assert config_map["metadata"]["annotations"] == {"grafana_folder": "GPUs"}
    assert json.loads(config_map["data"]["gpuvalidate.json"]) == json.loads((FILES / "dashboard.json").read_text())


@pytest.mark.parametrize("value", DASHBOARD)
def test_the_dashboard_needs_both_switches(value):
    assert ("ConfigMap", "gpuvalidate-dashboard") not in chart(value)
