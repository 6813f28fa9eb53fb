from pathlib import Path

from tests.support.daemons import promtool

HERE = Path(__file__).parent


def test_promtool_accepts_the_rules():
    status, said = promtool("check", "rules", HERE.parents[1] / "k8s/chart/files/alerts.yaml")
    assert status == 0, said


def test_each_alert_fires_on_its_node_and_on_no_other():
    status, said = promtool("test", "rules", HERE / "alerts_test.yaml")
    assert status == 0, said
