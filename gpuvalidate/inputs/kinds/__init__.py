"""One module for each kind of input, with a `KIND`: see ../kind.py. A module that is put here is found by itself."""

BUG_REPORT = "nvidia-bug-report.log"
BUG_REPORT_START = b"Start of NVIDIA bug report log file"


def has_nvidia_output(data: bytes, start: int = 0) -> bool:
    return any(data.find(mark, start) >= 0 for mark in (b"=NVSMI LOG=", b"<nvidia_smi_log>", BUG_REPORT_START))
