"""What a run was asked to do."""

from typing import Any, Literal

from msgspec import Struct

Weight = Literal["ignore", "warn", "fail"]


class Settings(Struct, frozen=True, kw_only=True):
    """One field for each option, under the flag's name. Durations are seconds, and our own paths are absolute."""

    only: tuple[str, ...] = ()
    skip: tuple[str, ...] = ()
    markers: str = ""
    keywords: str = ""
    workers: int = 0
    load_test: float = 0.0
    nccl_library: str | None = None
    check_dirs: tuple[str, ...] = ()

    host_root: str = "/"
    mounts: dict[str, str] = {}  # a path on the node -> where it is mounted apart from the host root
    driver_root: str | None = None
    scope: Literal["node", "container"] = "node"
    container_root: tuple[str, ...] = ()
    library_path: str | None = None
    pid: tuple[int, ...] = ()
    replay: str | None = None

    expect_gpus: int | None = None
    expect_driver: str | None = None
    expect_modules: tuple[str, ...] = ()
    expect_ports: int | None = None
    expect_idle: bool = False
    cuda_version: str | None = None
    gpus: tuple[str, ...] = ()
    require_workload: bool = False
    strict: bool = False
    findings: dict[str, Weight] = {}
    site: dict[str, Any] = {}  # free-form, for other people's validators

    wait: float = 0.0
    probe_timeout: float = 60.0
    timeout: float | None = None
    fix: bool = False
    load_modules: bool = False

    node_name: str | None = None
    kubeconfig: str | None = None
    namespace: str | None = None
    workload_image: str | None = None
    runtime_class: str | None = None

    format: Literal["text", "npd"] = "text"
    json: str | None = None
    junit_xml: str | None = None
    html: str | None = None
    textfile: str | None = None
    termination_log: str | None = None
    state_dir: str | None = None
    log_level: str = "warning"
    log_format: Literal["text", "json"] = "text"

    flags: tuple[str, ...] = ()  # not an option: the names of those that the command line gave, such as "expect-gpus"

    @property
    def run_limit(self) -> float:
        """Seconds that the whole run may take."""
        if self.timeout is not None:
            return self.timeout
        limit = self.wait + 600
        if self.load_test:
            limit += self.load_test + 60
        return limit
