"""Which GPU each of Slurm's numbers stands for. test_real_slurm.py holds one config against the real slurmd."""

import pytest

from gpuvalidate.node.access.facts import Facts
from gpuvalidate.node.access.root import Root
from gpuvalidate.node.slurm.numbers import slurm_numberings

MINORS = [2, 3, 1, 0]
BUS, FILES = [0, 1, 2, 3], [3, 2, 0, 1]
ALL_FILES = "Name=gpu File=/dev/nvidia[0-3]"
TWO_TYPES = "Name=gpu Type=a File=/dev/nvidia[0-1]\nName=gpu Type=b File=/dev/nvidia[2-3]"


@pytest.fixture
def numberings(node, monkeypatch):
    """numberings(gres=..., slurm=...) gives each possible order of Slurm's, as NVML's indexes."""
    node.gpus = 4
    monkeypatch.setenv("SLURMD_NODENAME", "gpu07")
    for address, minor in zip(node.addresses, MINORS, strict=True):
        node.write(f"/proc/driver/nvidia/gpus/{address}/information", f"Model: Tesla T4\nDevice Minor: {minor}\n")

    def read(directory="/etc/slurm", **files):
        for name, text in files.items():
            node.write(f"{directory}/{name}.conf", text)
        found = slurm_numberings(Root(str(node.root), Facts()))
        return [[address and node.addresses.index(address) for address in each.addresses] for each in found]

    return read


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"gres": "AutoDetect=nvml"}, [BUS]),
        ({"gres": f"AutoDetect=nvml\n{ALL_FILES}"}, [BUS]),
        ({"gres": "AutoDetect=nvidia"}, [FILES]),
        ({"gres": ALL_FILES}, [FILES]),
        ({"gres": '\ufeff# AutoDetect=nvml\r\nname=GPU \\\r\n file="/dev/nvidia[0-3]"\r\n'}, [FILES]),
        ({"gres": "Name=gpu File=/dev/nvidia[2-3]\nName=gpu File=/dev/nvidia0,/dev/nvidia9"}, [[0, 1, 3, None]]),
        ({"gres": f"NodeName=gpu[06-08] AutoDetect=off {ALL_FILES}\nAutoDetect=nvml"}, [FILES]),
        ({"gres": f"NodeName=gpu[7-8],x[1,2] AutoDetect=off {ALL_FILES}\nAutoDetect=nvml"}, [BUS]),
        ({"gres": "AutoDetect=nvml\nName=gpu File=/dev/nvidia[0-1]"}, [[2, 3]]),
        ({"gres": "AutoDetect=nvml", "slurm": "NodeName=DEFAULT Gres=gpu:t4:3,shard:9\nNodeName=gpu07"}, [[0, 2, 3]]),
        ({"gres": TWO_TYPES, "slurm": "Include n.conf", "n": "NodeName=gpu07 Gres=gpu:b:2,gpu:a:1"}, [[0, 1, 3]]),
        ({"gres": "Name=gpu MultipleFiles=/dev/nvidia1,/dev/nvidia-caps/nvidia-cap21\n" * 2}, [[2, 2]]),
        ({"gres": ALL_FILES, "cgroup": "ConstrainDevices=yes", "slurm": "TaskPlugin=task/cgroup"}, [FILES]),
        ({"gres": ALL_FILES, "cgroup": "ConstrainCores=yes"}, [FILES, BUS]),
        ({"gres": ALL_FILES, "slurm": "TaskPlugin=task/affinity"}, [FILES, BUS]),
        ({}, [BUS, FILES]),
        ({"gres": "AutoDetect=full"}, [BUS, FILES]),
        ({"gres": f"NodeName=other {ALL_FILES}"}, [BUS, FILES]),
        ({"gres": "Name=gpu File=/dev/nvidia[0-x]"}, [BUS, FILES]),
        ({"gres": "Name=gpu File=/dev/nvidia[0-999999999]"}, [BUS, FILES]),
        ({"gres": f"{ALL_FILES}\nInclude gres.conf"}, [BUS, FILES]),
        ({"gres": f"{ALL_FILES}\nInclude gone.conf"}, [BUS, FILES]),
    ],
)
def test_the_config_gives_the_order(numberings, files, expected):
    assert numberings(**files) == expected


def test_the_config_is_found_where_slurmd_has_it(numberings, monkeypatch):
    assert numberings("/run/slurm/conf", gres="AutoDetect=nvml") == [BUS]
    monkeypatch.setenv("SLURM_CONF", "/opt/site/slurm.conf")
    assert numberings("/opt/site", gres=ALL_FILES) == [FILES]
