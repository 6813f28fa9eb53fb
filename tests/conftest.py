import gc
import importlib
import os
import shutil
import signal

import pytest

from gpuvalidate import Settings
from gpuvalidate.kube.api import Api
from gpuvalidate.run.engine.catalog import Catalog
from gpuvalidate.signals import ENDING
from tests.support.apiserver import ApiServer

pytest.register_assert_rewrite("tests.support.twins")

from tests.support import command  # noqa: E402
from tests.support.node import Node  # noqa: E402
from tests.support.tree import device_maker  # noqa: E402


def pytest_configure():
    device_maker()  # before any test copies the environment, to which this may add
    # A background job starts with some signals ignored, and the command would rightly go on ignoring them.
    for number in ENDING:
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, signal.SIG_DFL)


def pytest_collection_finish():
    """Most tests fork a run from this process. Each would import these again, and its collector copy every page."""
    for name in ("pynvml", "gpuvalidate.run.supervisor"):
        importlib.import_module(name)
    Catalog(Settings())
    gc.freeze()


def pytest_collection_modifyitems(config, items):
    if "e2e" not in config.option.markexpr:
        slow = [item for item in items if item.get_closest_marker("e2e")]
        config.hook.pytest_deselected(items=slow)
        items[:] = [item for item in items if item not in slow]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """CI has every part but a GPU, so there a skip means that something went untested."""
    report = yield
    unexpected = report.skipped and not hasattr(report, "wasxfail") and not item.get_closest_marker("gpu")
    if unexpected and os.environ.get("CI") == "true":
        report.outcome, report.longrepr = "failed", f"CI allows no skip. {report.longrepr[2]}"
    return report


@pytest.fixture(autouse=True)
def _own_environment(monkeypatch):
    """Settings in the developer's shell do not reach the command under test."""
    for name in list(os.environ):
        if name.startswith("GPUVALIDATE_") or name in ("CUDA_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES"):
            monkeypatch.delenv(name)


@pytest.fixture
def node(tmp_path):
    """An empty simulated node: call node.healthy(), or lay it out layer by layer."""
    yield Node(tmp_path / "roots/host")
    shutil.rmtree(tmp_path / "roots", ignore_errors=True)


@pytest.fixture
def validate():
    """validate(node, *args) runs the command on that node and gives an Outcome. With installed=True, as a program."""
    return command.validate


@pytest.fixture
def server(tmp_path):
    with ApiServer(tmp_path) as running:
        yield running


@pytest.fixture
def api(server):
    with Api(str(server.kubeconfig)) as client:
        yield client
