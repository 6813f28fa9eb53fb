"""Reports of nodes with an inventory and made-up measurements."""

import random

from gpuvalidate.report.model import CheckResult, Measurement, Report

H100, A100 = "NVIDIA H100 80GB HBM3", "NVIDIA A100-SXM4-80GB"
USUAL = {"host-to-device": 50.0, "memory-bandwidth": 2000.0}


def address(index):
    return f"0000:{0x10 + index:02x}:00.0"


def subject(index):
    return f"gpu {address(index)}"


def adapter(index):
    port = {"number": 1, "state": "ACTIVE", "rate": 400, "link_layer": "InfiniBand", "counters": {"link_downed": 0}}
    return {"name": f"mlx5_{index}", "board": "MT_0000000838", "firmware": "28.39.1002", "ports": [port]}


def node(name, chance, gpus=8, speed=1.0, noise=0.01, **of_each_gpu):
    gpu = {"name": H100, "mig": "disabled", "vbios": "96.00.74.00.01", "power_limit_watts": 700, "nvlinks_up": 18}
    subjects = [subject(index) for index in range(gpus)]
    return Report(
        node=name,
        verdict="pass",
        checks=[CheckResult("cuda.kernel", "cuda", "passed", subjects=subjects)],
        inventory={
            "gpu_count": gpus,
            "gpus": [{"index": index, "address": address(index), **gpu, **of_each_gpu} for index in range(gpus)],
            "adapters": [adapter(0), adapter(1)],
        },
        measurements=[
            Measurement(name=name, subject=each, value=usual * speed * chance.gauss(1, noise), unit="GB/s")
            for each in subjects
            for name, usual in USUAL.items()
        ],
    )


def nodes(count, prefix="gpu", seed=0, **options):
    chance = random.Random(seed)
    return [node(f"{prefix}-{number}", chance, **options) for number in range(count)]


def scale(report, gpu, factor, name="host-to-device"):
    """Multiply one GPU's measurement."""
    report.measurements = [
        Measurement(name=each.name, subject=each.subject, value=each.value * factor, unit=each.unit)
        if (each.name, each.subject) == (name, subject(gpu))
        else each
        for each in report.measurements
    ]
