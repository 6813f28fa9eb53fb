import pytest

from tests.gate.slurm.stand_in import Hooks


@pytest.fixture
def hooks(node, tmp_path, monkeypatch):
    """A node whose GPU 0 has ECC errors, with a job on that GPU."""
    node.healthy().nvml(ecc_errors={0: 4})
    return Hooks(node, tmp_path, monkeypatch)
