"""What is asked of a replayed file: answered from what it holds, and kept in a capture."""

import pytest

from gpuvalidate.api.settings import Settings
from gpuvalidate.capture.file import make_capture, pack
from gpuvalidate.commands.shared.replaying import replay_options
from gpuvalidate.report.model import Report
from tests.support.captures import replay
from tests.support.nvidia_files import SOUND, SOUND_XML

PASCAL = SOUND.replace("0x223610DE", "0x1BB310DE")


@pytest.mark.parametrize(
    ("text", "option", "status", "codes"),
    [
        (SOUND, "--expect-driver=550", 0, []),
        (SOUND_XML, "--expect-driver=570", 1, ["driver.unexpected-version"]),
        (SOUND, "--cuda-version=12.4", 0, []),
        (SOUND_XML, "--cuda-version=12.4", 0, []),
        (SOUND, "--cuda-version=13.0", 1, ["cuda.driver-too-old"]),
        (PASCAL, "--cuda-version=13.0", 1, ["cuda.gpu-too-old"]),
        (SOUND.replace("0x223610DE", "N/A"), "--cuda-version=12.4", 3, []),
    ],
    ids=["driver", "other driver", "cuda", "cuda in xml", "old driver", "old gpu", "unknown gpu"],
)
def test_nvidia_smis_output_answers_from_what_it_prints(tmp_path, text, option, status, codes):
    (tmp_path / "smi").write_text(text)
    outcome = replay(tmp_path / "smi", option)
    assert (outcome.status, outcome.codes) == (status, codes), outcome


def test_a_capture_keeps_what_was_asked_but_not_where_history_is_written(tmp_path):
    asked = {"expect_ports": 8, "expect_idle": True, "strict": True, "load_test": 30.0, "nccl_library": "/opt/nccl.so"}
    capture = make_capture(Settings(**asked, state_dir="/var/lib/state"), Report(node="a", verdict="pass"), {})
    (tmp_path / "capture").write_bytes(pack(capture))
    options = replay_options({"replay": str(tmp_path / "capture")})
    assert options.items() >= asked.items()
    assert "state_dir" not in options
