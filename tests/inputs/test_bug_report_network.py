"""The network's checks and the signs of wear, on a replayed bug report or an earlier release's capture."""

import pytest

from tests.support.captures import replay
from tests.support.nvidia_files import LOADED, SECTIONS, bug_report
from tests.support.paths import STORED

SHORT, VERBOSE, IBSTAT = "/usr/bin/lspci -nn", "/usr/bin/lspci -nnDvvvxxxx", "/usr/sbin/ibstat"
CARD = "e1:00.0 Infiniband controller [0207]: Mellanox Technologies MT2910 Family [ConnectX-7] [15b3:1021]\n"
FUNCTION = "e1:00.2 Infiniband controller [0207]: Mellanox Technologies Device [15b3:101e]\n"
DIED = "[  900.000000] mlx5_core 0000:{}: poll_health:174:(pid 0): device's health compromised - reached miss count\n"
PEERMEM = {"*** /proc/modules": SECTIONS["*** /proc/modules"] + "nvidia_peermem 100 0 - Live 0x0 (POE)\n"}


def ibstat(index, card=None, chip=4129, state="Active", rate=400):
    return (
        f"CA 'mlx5_{index}'\n\tCA type: MT{chip}\n\tNumber of ports: 1\n\tFirmware version: 28.41.1000\n"
        f"\tNode GUID: 0xb83fd20300a17c{index:02}\n\tSystem image GUID: 0xb83fd20300a17c{card or index:02}\n"
        f"\tPort 1:\n\t\tState: {state}\n\t\tPhysical state: LinkUp\n\t\tRate: {rate}\n\t\tSM lid: 1\n"
        "\t\tLink layer: InfiniBand\n"
    )


THREE_PORTS = ibstat(1) + ibstat(2) + ibstat(3)


@pytest.fixture
def judged(tmp_path):
    def judge(changes, *arguments):
        (tmp_path / "report").write_bytes(bug_report(PEERMEM | {SHORT: SECTIONS[SHORT] + CARD} | changes))
        return replay(tmp_path / "report", *arguments)

    return judge


def said(outcome):
    assert outcome.status == bool(outcome.codes), outcome
    return outcome.codes + outcome.warning_codes


@pytest.mark.parametrize(("address", "codes"), [("e1:00.0", ["network.firmware-dead"]), ("e1:00.2", [])])
def test_dead_firmware(judged, address, codes):
    outcome = judged({SHORT: SECTIONS[SHORT] + CARD + FUNCTION, "dmesg:": LOADED + DIED.format(address)})
    assert said(outcome) == codes


@pytest.mark.parametrize(("count", "code"), [(1, "network.firmware-timeouts"), (2, "network.firmware-dead")])
def test_one_timeout_only_warns_where_no_port_tells(judged, count, code):
    line = "[  900.000000] mlx5_core 0000:e1:00.0: ACCESS_REG(0x805) timeout. Will cause a leak of a command resource\n"
    assert said(judged({"dmesg:": LOADED + line * count})) == [code]


@pytest.mark.parametrize(
    ("listing", "codes"),
    [
        (f"0000:{CARD}\tControl: I/O-\n", ["network.no-driver"]),
        (f"0000:{CARD}\tControl: I/O-\n\tKernel driver in use: mlx5_core\n", []),
        (None, []),
    ],
)
def test_only_a_verbose_listing_shows_that_a_card_has_no_driver(judged, listing, codes):
    assert said(judged({VERBOSE: listing})) == codes


def test_without_ibstat_the_ports_are_not_checked(judged):
    outcome = judged({})
    assert (outcome.check("network.firmware")["status"], outcome.check("network.ports")["unchecked"]) == (
        "passed",
        True,
    )
    assert judged({}, "--expect-ports", 1).status == 3


@pytest.mark.parametrize(
    ("more", "codes"),
    [
        (ibstat(4), []),
        (ibstat(4, state="Down"), ["network.port-down"]),
        (ibstat(4, state="Initializing"), ["network.no-subnet-manager"]),
        (ibstat(4, rate=200), ["network.port-slow"]),
        (ibstat(4, state="Down") + ibstat(5, card=4, state="Down"), []),
        (ibstat(4, card=1, chip=4126, state="Initializing"), []),
    ],
    ids=["sound", "down", "init", "slow", "uncabled card with two ports", "virtual function"],
)
def test_ports_in_ibstat(judged, more, codes):
    outcome = judged({IBSTAT: THREE_PORTS + more})
    assert said(outcome) == codes
    assert outcome.report["inventory"]["adapters"][0]["firmware"] == "28.41.1000"
    assert "b83fd2" not in str(outcome.report)
    assert outcome.check("network.acs")["unchecked"]


def test_an_ibstat_that_broke_off_does_not_pass(judged):
    outcome = judged({IBSTAT: THREE_PORTS + ibstat(4).partition("\t\tRate")[0]})
    assert (said(outcome), outcome.check("network.ports")["unchecked"]) == ([], True)


def test_more_adapters_than_any_machine_has_are_not_judged(judged):
    assert judged({IBSTAT: "".join(map(ibstat, range(1, 1000)))}).check("network.ports")["unchecked"]


@pytest.mark.parametrize(("expected", "status"), [(2, 3), (3, 0), (4, 1)])
def test_expect_ports_is_undecided_where_some_may_not_be_for_jobs(judged, expected, status):
    assert judged({IBSTAT: THREE_PORTS}, "--expect-ports", expected).status == status


def test_neither_peermem_nor_dma_buf(judged):
    outcome = judged({IBSTAT: THREE_PORTS, "*** /proc/modules": SECTIONS["*** /proc/modules"]})
    assert said(outcome) == ["network.no-gpudirect"]


WEAR = {
    "health.pcie-errors": "nvidia 0000:1a:00.0: PCIe Bus Error: severity=Corrected, type=Data Link Layer",
    "health.host-memory": "EDAC MC0: 1 UE memory read error on CPU_SrcID#0_MC#0_Chan#1_DIMM#0 (channel:1)",
    "health.xid-flood": "NVRM: Xid (PCI:0000:1a:00): 92, High single-bit ECC error rate",
}


@pytest.mark.parametrize("code", WEAR)
def test_signs_of_wear_in_dmesg(judged, code):
    lines = "".join(f"[  {900 + second}.000000] {WEAR[code]}\n" for second in range(30))
    assert said(judged({"dmesg:": LOADED + lines})) == [code]


def test_a_capture_of_release_0_1_0_leaves_the_network_not_checked():
    capture = STORED / "release-0.1.0/capture.json.gz"
    outcome = replay(capture)
    assert said(outcome) == []
    assert "passed" not in [check["status"] for check in outcome.report["checks"] if check["validator"] == "network"]
    assert all(outcome.check(f"network.{name}")["unchecked"] for name in ("adapters", "firmware", "ports"))
    assert replay(capture, "--expect-ports", 8).status == 3
