import pytest

from tests.support.inside import inside
from tests.support.node import A100, B200, H100
from tests.support.twins import twins

MANAGER = "/usr/bin/nv-fabricmanager"
CONFIG = "/usr/share/nvidia/nvswitch/fabricmanager.cfg"
ONLY = ["--only", "cuda,health"]


def hgx(node, up, model=H100, manager="550.90.12", running=None, **settings):
    node.healthy(model=model, gpus=8, **settings)
    if model != B200:
        node.nvswitches()
    if manager:
        node.program(MANAGER, f"Fabric Manager version is : {manager}")
    if up if running is None else running:
        node.process(900, MANAGER)
    node.nvml(fabric_state=3 if up else 2)
    node.cuda(init=0 if up else 802)


@pytest.mark.parametrize("model", [A100, H100], ids=["A100", "H100"])
@twins("cuda.fabric-manager-missing", clues=["802", "NVSwitch"], fix="nvidia-fabricmanager-550=550.90.12")
def test_missing(node, broken, model):
    hgx(node, not broken, model, manager=None if broken else "550.90.12")
    node.write("/etc/apt/sources.list.d/cuda.list")


@twins("cuda.fabric-manager-version", clues=["550.127.05", "550.90.12"])
def test_wrong_version(node, broken):
    hgx(node, not broken, manager="550.127.05" if broken else "550.90.12")


@twins("cuda.fabric-manager-version", warning=True, clues=["550.127.05"])
def test_upgraded_while_it_runs(node, broken):
    hgx(node, True, manager="550.127.05" if broken else "550.90.12")


@twins("cuda.fabric-manager-stopped", fix="systemctl enable --now nvidia-fabricmanager")
def test_stopped(node, broken):
    hgx(node, not broken)


@pytest.mark.parametrize("lacking", ["ib_umad", "nvlsm"])
@twins("cuda.fabric-prerequisite", clues=["ib_umad|nvlsm"])
def test_prerequisites(node, broken, lacking):
    hgx(node, not broken, B200, manager="570.124.06", version="570.124.06")
    if not broken or lacking != "ib_umad":
        node.load("ib_umad")
    if not broken or lacking != "nvlsm":
        node.program("/opt/nvidia/nvlsm/sbin/nvlsm")


@twins("cuda.fabric-not-ready", clues=["in progress"])
def test_still_training(node, broken):
    hgx(node, not broken, running=True)


@twins("cuda.fabric-not-ready", clues=["802"])
def test_a_virtual_machine_leaves_it_to_the_hypervisor(node, broken):
    node.healthy(model=H100).nvml(fabric_state=2 if broken else 3)
    node.cuda(init=802 if broken else 0)


@twins("cuda.fabric-not-ready", clues=["802"])
def test_from_a_container(node, broken):
    args = inside(node.set(model=A100))
    node.nvswitches()
    node.cuda(init=802 if broken else 0)
    return args


def test_a_bad_gpu_is_a_second_cause(node, validate):
    hgx(node, False)
    node.nvml(fabric_state=2, ecc_errors={3: 1})
    outcome = validate(node, "--only", "cuda,health")
    assert sorted(outcome.codes) == ["cuda.fabric-manager-stopped", "health.ecc-errors"]


def test_a_gpu_that_joins_just_after_nvml_looks(node, validate):
    hgx(node, True)
    node.nvml(fabric_state={**dict.fromkeys(range(8), 3), 5: 2})
    outcome = validate(node, "--only", "cuda")
    assert (outcome.status, outcome.warning_codes) == (0, []), outcome


@pytest.mark.parametrize("persistence", [0, 1])
def test_in_progress_may_be_our_own_doing_without_persistence(node, validate, persistence):
    hgx(node, True)
    node.nvml(fabric_state=2, persistence=persistence)
    node.remove(f"{node.libs}/libcuda.*")
    outcome = validate(node, "--only", "cuda.fabric")
    assert outcome.codes + outcome.warning_codes == ["cuda.fabric-not-ready"]
    assert outcome.status == persistence
    (finding,) = outcome.causes + outcome.warnings
    assert finding["heals"] == bool(persistence)


@twins("cuda.fabric-not-ready", clues=["802"])
def test_gpus_wait_for_their_partition(node, broken):
    hgx(node, False, running=True)
    node.nvml(fabric_state=2, nvlinks=18, nvlinks_down=18)
    node.write(CONFIG, f"# FABRIC_MODE=1 is for shared switches\nFABRIC_MODE={0 if broken else 1}\n")
    return ONLY


@pytest.mark.parametrize("sound", [{"virtualization": 3}, {"mig_instances": 1}], ids=["vGPU host", "MIG"])
@twins("cuda.fabric-degraded-gpu", clues=["GPU 7 ", "Not Supported"])
def test_completed_but_not_supported(node, broken, sound):
    hgx(node, True)
    node.nvml(fabric_state=3, fabric_status={7: 3}, nvlinks=18, nvlinks_down={7: 18}, **({} if broken else sound))
    return ONLY


@pytest.mark.parametrize(("mask", "clue"), [(0x19A, "route"), (0x5AA, "too few NVLinks")])
def test_the_health_mask_explains_802(node, validate, mask, clue):
    hgx(node, True)
    node.nvml(fabric_state=3, fabric_health=mask)
    node.cuda(init=802)
    outcome = validate(node, "--only", "cuda")
    assert outcome.codes == ["cuda.fabric-unhealthy"], outcome
    assert clue in outcome.causes[0]["summary"]


@twins("cuda.fabric-unhealthy", clues=["GPU 2 ", "0x19a"])
def test_unhealthy_route(node, broken):
    hgx(node, True)
    node.nvml(fabric_state=3, fabric_health={2: 0x19A if broken else 0})
    return ONLY


@pytest.mark.parametrize("mask", [0x1A9, 0x1A6, 0x16A])
@twins("cuda.fabric-limited", warning=True, clues=["8 GPUs"])
def test_limited(node, broken, mask):
    hgx(node, True)
    node.nvml(fabric_state=3, fabric_health=mask if broken else 0x1AA)
    return ["--only", "cuda.fabric-health,cuda.fabric"]


@pytest.mark.parametrize(("model", "state"), [(A100, 0), (H100, 3)], ids=["A100", "H100"])
@twins("health.nvlink-down", clues=["Every NVLink", "8 GPUs"])
def test_every_link_down_on_every_gpu(node, broken, model, state):
    hgx(node, True, model)
    node.nvml(fabric_state=state, nvlinks=12, nvlinks_down=12 if broken else 0)
    return ONLY


@twins("health.nvlink-down", warning=True, clues=["8 GPUs", "4 of 18"])
def test_the_same_links_down_on_each_unless_it_is_sold_so(node, broken):
    hgx(node, True, H100 if broken else H100._replace(name="NVIDIA H800"))
    node.nvml(fabric_state=3, nvlinks=18, nvlinks_down=4)
    return ONLY


@pytest.mark.parametrize(("listed", "down", "warns"), [(8, 0, False), (8, 2, True), (18, 10, False), (18, 12, True)])
def test_an_export_model_still_needs_its_eight_links(node, validate, listed, down, warns):
    hgx(node, True, H100._replace(name="NVIDIA H800"))
    node.nvml(fabric_state=3, nvlinks=listed, nvlinks_down=down)
    assert validate(node, "--only", "health.nvlink").warning_codes == ["health.nvlink-down"] * warns


@twins("health.nvlink-down", warning=True, clues=["4 GPUs", "6 of 18"])
def test_a_board_of_four_uses_every_link_unless_it_is_virtual(node, broken):
    node.healthy(model=H100, gpus=4).nvml(nvlinks=18, nvlinks_down=6, virtualization=0 if broken else 1)
    return ["--only", "health.nvlink"]


def test_links_without_a_manager_are_no_second_cause(node, validate):
    hgx(node, False, A100)
    node.nvml(nvlinks=12, nvlinks_down=12)
    assert validate(node, *ONLY).codes == ["cuda.fabric-manager-stopped"]


def test_one_gpu_of_a_board_in_a_virtual_machine_has_no_links_up(node, validate):
    node.healthy(model=H100, gpus=1).nvml(fabric_state=3, virtualization=1, nvlinks=18, nvlinks_down=18)
    outcome = validate(node, *ONLY)
    assert (outcome.status, outcome.warning_codes, outcome.check("health.nvlink")["status"]) == (0, [], "skipped")


@twins("cuda.confidential-not-ready", fix="conf-compute -srs 1")
def test_802_under_confidential_computing(node, broken):
    hgx(node, True)
    node.nvml(fabric_state=3, confidential=1, ready=not broken)
    node.cuda(init=802 if broken else 0)
    return ONLY
