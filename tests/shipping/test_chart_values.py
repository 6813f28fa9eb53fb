"""What the chart's values for production change in the rendered objects."""

import json

import pytest

from gpuvalidate.kube.exclusion import affinity_against_new_pods
from gpuvalidate.options import Parser, Sources, table
from tests.shipping.test_manifests import EVERYTHING, K8S, chart, objects, pod, rights, tool

WORKLOADS = {
    "fleet": ("Job", "gpuvalidate-fleet"),
    "nodeJob": ("Job", "gpuvalidate-node"),
    "watch": ("DaemonSet", "gpuvalidate-watch"),
    "ungate": ("Job", "gpuvalidate-ungate"),
}
ALL = ("nodeJob.enabled=true", "watch.enabled=true", "ungate.onUninstall=true")
OUR_TAINTS = {"gpuvalidate.io/failed", "gpuvalidate.io/pending"}
FOR_A_POD = {
    "podAnnotations": {"sidecar.istio.io/inject": "false"},
    "nodeSelector": {"pool": "a"},
    "tolerations": [{"key": "dedicated", "operator": "Exists"}],
    "priorityClassName": "high",
    "extraVolumes": [{"name": "checks", "configMap": {"name": "checks"}}],
    "extraVolumeMounts": [{"name": "checks", "mountPath": "/checks"}],
}


def arguments(rendered, workload):
    return pod(rendered[WORKLOADS[workload]])["containers"][0]["args"]


def parsed(words, command):
    """The options as the command reads them."""
    parser = Parser("gpuvalidate", "")
    parser.add_options(table.of(command))
    return Sources(parser.parse_args(words[1:])).read(table.of(command))


@pytest.mark.parametrize("workload", WORKLOADS)
def test_each_workload_takes_the_usual_pod_values(workload):
    command = [tool("helm"), "template", "gpuvalidate", K8S / "chart", f"--set={','.join(ALL)}"]
    rendered = objects(*command, f"--set-json={workload}={json.dumps(FOR_A_POD)}")
    template = rendered.pop(WORKLOADS[workload])["spec"]["template"]
    spec = template["spec"]
    assert template["metadata"]["annotations"].items() >= FOR_A_POD["podAnnotations"].items()
    assert (spec["nodeSelector"], spec["priorityClassName"]) == ({"pool": "a"}, "high")
    assert {each["key"] for each in spec["tolerations"]} == {"dedicated", "nvidia.com/gpu", *OUR_TAINTS}
    assert spec["volumes"][-1:] == FOR_A_POD["extraVolumes"]
    assert spec["containers"][0]["volumeMounts"][-1:] == FOR_A_POD["extraVolumeMounts"]
    assert "dedicated" not in str(rendered)


def test_common_labels_reach_every_object_and_pod_but_no_selector():
    labels = r"commonLabels.team=gpu,commonLabels.app\.kubernetes\.io/name=other,watch.podMonitor.labels.team=own"
    rendered = chart(*ALL, labels, "watch.publish=true", "watch.podMonitor.enabled=true")
    monitor = rendered.pop(("PodMonitor", "gpuvalidate-watch"))
    assert monitor["metadata"]["labels"]["team"] == "own"
    for each in [*rendered.values(), *(rendered[key]["spec"]["template"] for key in WORKLOADS.values())]:
        assert each["metadata"]["labels"].items() >= {"team": "gpu", "app.kubernetes.io/name": "gpuvalidate"}.items()
    selector = chart(*ALL)[WORKLOADS["watch"]]["spec"]["selector"]
    assert rendered[WORKLOADS["watch"]]["spec"]["selector"] == monitor["spec"]["selector"] == selector


def test_a_digest_replaces_the_tag_everywhere():
    digest = "sha256:" + "ab" * 32
    text = str(chart(*ALL, *EVERYTHING, "workloadPod.enabled=true", f"image.digest={digest}", "image.tag=v7"))
    assert (f"--workload-image=gpuvalidate@{digest}" in text, "v7" in text) == (True, False)


def test_the_gates_values_are_options_that_the_commands_take():
    both = ["taint=true", "taintOn={cuda,health.*}", "taintGrace=0", "strict=true"]
    values = [f"{workload}.{value}" for workload in ("fleet", "watch") for value in both]
    rendered = chart(*ALL, *values, "watch.hold=true", "fleet.maxFailed=3", "fleet.leaveOut={cordoned,not-ready}")
    gate = {"taint_on": ("cuda", "health.*"), "taint_grace": 0, "strict": True}
    fleet = parsed(arguments(rendered, "fleet"), "cluster")
    assert fleet.items() >= (gate | {"max_failed": 3, "leave_out": ("cordoned", "not-ready")}).items()
    watch = parsed([word for word in arguments(rendered, "watch") if "--config" not in word], "watch")
    assert watch.items() >= (gate | {"hold": True, "state_dir": "/var/lib/gpuvalidate"}).items()


@pytest.mark.parametrize(
    ("value", "words"),
    [
        ("watch.hold=true", "watch.hold needs watch.taint"),
        ("watch.requestRepairs=true,watch.taint=true", "requestRepairs needs publish"),
        ("fleet.requestRepairs=true,fleet.publish=true", "requestRepairs needs publish"),
        ("image.digest=abc", "digest"),
        ("fleet.mode=daily", "mode"),
        ("fleet.mode=cronjob,fleet.schedule=", "needs fleet.schedule"),
        ("fleet.leaveOut={drained}", "leaveOut"),
    ],
)
def test_a_wrong_value_is_refused(value, words):
    with pytest.raises(ValueError, match=words):
        chart(*ALL, value)


def test_a_cap_of_zero_is_passed_on_and_a_null_one_is_not():
    rendered = chart(*ALL, "watch.maxTainted=0", "fleet.maxTainted=null")
    assert "--max-tainted=0" in arguments(rendered, "watch")
    assert "--max-tainted" not in str(arguments(rendered, "fleet"))


def test_a_plain_job_is_no_hook_and_is_renamed_when_it_changes():
    def job(*values):
        (found,) = [each for (kind, _), each in chart("fleet.mode=job", *values).items() if kind == "Job"]
        return found["metadata"]

    assert "annotations" not in job()
    assert len({job()["name"], job("fleet.strict=true")["name"], job("config.expect-gpus=8")["name"]}) == 3


def test_a_cronjob_runs_the_hooks_pod():
    rendered = chart("fleet.mode=cronjob", "fleet.schedule=@daily")
    spec = rendered["CronJob", "gpuvalidate-fleet"]["spec"]
    assert (spec["schedule"], WORKLOADS["fleet"] in rendered) == ("@daily", False)
    assert spec["jobTemplate"]["spec"]["template"] == chart()[WORKLOADS["fleet"]]["spec"]["template"]


def test_removing_the_taints_is_opt_in_and_brings_its_own_rights():
    assert "ungate" not in str(chart(*EVERYTHING, "watch.taint=true"))
    rendered = chart(*ALL)
    hooks = [each["metadata"]["annotations"] for (_, name), each in rendered.items() if name.endswith("-ungate")]
    assert [each["helm.sh/hook"] for each in hooks] == ["post-delete"] * 4
    assert rights(rendered, "ungate") == {"get nodes", "list nodes", "patch nodes", "patch nodes/status"}
    assert arguments(rendered, "ungate") == ["ungate", "--all"]


@pytest.mark.parametrize("value", ["fleet.publish=true", "watch.publish=true", "watch.publish=true,ungate=null"])
def test_a_release_that_publishes_withdraws_its_passes_when_it_is_uninstalled(value):
    rendered = chart(*EVERYTHING, value)
    assert rights(rendered, "ungate") == {"get nodes", "list nodes", "patch nodes/status"}
    assert arguments(rendered, "ungate") == ["ungate", "--all", "--only-passes"]


def test_a_taint_comes_with_events_and_a_workload_pod_with_claims():
    rendered = chart(*ALL, "watch.taint=true", "workloadPod.enabled=true")
    assert "create events" in rights(rendered, "watch-events")
    assert "create resourceclaims" in rights(rendered, "node")


@pytest.mark.parametrize("account", ["fleet", "watch"])
def test_who_publishes_may_tell_pods_in_any_namespace(account):
    rendered = chart(*ALL, f"{account}.publish=true")
    cluster_wide = {key: each for key, each in rendered.items() if key[0] == "ClusterRole"}
    assert rights(cluster_wide, account) >= {"create events", "list pods"}


@pytest.mark.parametrize(
    ("values", "in_config", "in_node_job"),
    [
        ("config.expect-gpus=8", False, False),
        ("config.load-test=30s", True, True),
        ("config.load_test=60", True, True),
        ("config.load-test=0s", False, False),
        ("nodeJob.args={--load-test,2m}", False, True),
        ("config.load-test=30s,nodeJob.args={--load-test=0,--expect-gpus=8}", True, False),
    ],
)
def test_only_a_load_test_keeps_pods_off_and_lets_the_fleet_read_the_config(values, in_config, in_node_job):
    rendered = chart(*ALL, "nodeJob.nodeName=gpu-7", values)
    assert (pod(rendered[WORKLOADS["nodeJob"]]).get("affinity") == affinity_against_new_pods()) == in_node_job
    assert ("get configmaps" in rights(rendered, "fleet")) == in_config


def test_a_node_job_that_the_scheduler_places_has_no_rule_that_would_keep_itself_off():
    affinity = pod(chart(*ALL, "config.load-test=30s")[WORKLOADS["nodeJob"]])["affinity"]
    assert list(affinity) == ["nodeAffinity"]


def test_an_upgrade_that_reuses_the_released_values_renders():
    """With --reuse-values, Helm takes the old chart's defaults, so every newer value is missing."""
    shared = [*FOR_A_POD, "taintOn", "taintGrace", "strict", "requestRepairs"]
    newer = ["commonLabels", "image.digest", "ungate", "watch.hold", "watch.stateDir", "watch.holdTimeout"]
    newer += ["watch.dashboard", "watch.prometheusRule.runbookUrl", "fleet.dryRun", "fleet.tolerate"]
    newer += ["watch.confine"]
    newer += [f"fleet.{name}" for name in (*shared, "mode", "schedule", "leaveOut", "reportsVolume")]
    newer += [f"watch.{name}" for name in shared] + [f"nodeJob.{name}" for name in FOR_A_POD]
    assert chart(*EVERYTHING, *(f"{name}=null" for name in newer)) == chart(*EVERYTHING, "watch.stateDir=")
