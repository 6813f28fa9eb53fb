"""The real Prometheus, with the chart's rules and nothing to wait for."""

import json
from urllib.parse import urlencode

import yaml

from tests.support import parts
from tests.support.daemons import Daemon, get


class Prometheus(Daemon):
    """It scrapes these ports of this machine. No alert has a `for`: tests/shipping/alerts_test.yaml covers those."""

    def __init__(self, folder, rules, ports):
        for group in rules["groups"]:
            for rule in group["rules"]:
                rule.pop("for", None)
        targets = [f"127.0.0.1:{port}" for port in ports]
        config = {
            "global": {"scrape_interval": "1s", "evaluation_interval": "500ms"},
            "rule_files": ["rules.yaml"],
            "scrape_configs": [{"job_name": "nodes", "static_configs": [{"targets": targets}]}],
        }
        (folder / "rules.yaml").write_text(yaml.safe_dump(rules))
        (folder / "prometheus.yaml").write_text(yaml.safe_dump(config))
        argv = [parts.program("prometheus"), "--web.listen-address=127.0.0.1:0"]
        argv += [f"--config.file={folder}/prometheus.yaml", f"--storage.tsdb.path={folder}/tsdb"]
        super().__init__(argv, folder / "prometheus.log")

    def ask(self, path, **parameters):
        self.says("Server is ready")
        port = int(self.says(r'Listening on".*address=127.0.0.1:(\d+)')[1])
        status, text = get(port, f"/api/v1/{path}?{urlencode(parameters)}")
        assert status == 200, text
        return json.loads(text)["data"]

    def query(self, expression):
        """Each result's value, by its labels' values in the order of their names."""
        results = self.ask("query", query=expression)["result"]
        return {_named(each["metric"]): float(each["value"][1]) for each in results}

    def alerts(self):
        """Each alert, by its labels' values in the order of their names."""
        return {_named(alert["labels"]): alert for alert in self.ask("alerts")["alerts"]}


def _named(labels):
    return " ".join(value for name, value in sorted(labels.items()) if name != "severity")
