"""Find the API server and the credentials for it. The kubernetes client does this part, and is slow to import."""

import importlib
import os
import shutil
import tempfile
from typing import Any

from gpuvalidate.node.access.facts import Unreadable

SERVICE_ACCOUNT = "/var/run/secrets/kubernetes.io/serviceaccount"


class NoCredentials(Unreadable):
    """There is no kubeconfig and no service account, or they cannot be used."""


def in_a_pod_with_a_token() -> bool:
    return bool(os.environ.get("KUBERNETES_SERVICE_HOST")) and os.path.exists(f"{SERVICE_ACCOUNT}/token")


class Credentials:
    """Uses the first of these: the given kubeconfig, $KUBECONFIG, the pod's service account, ~/.kube/config."""

    def __init__(self, kubeconfig: str | None) -> None:
        self._library: Any = importlib.import_module("kubernetes")
        self._key_directory: str | None = None
        self._configuration = self._library.client.Configuration()
        source = kubeconfig or os.environ.get("KUBECONFIG")
        if not source and not in_a_pod_with_a_token():
            source = os.path.expanduser("~/.kube/config")
        if source and not any(map(os.path.isfile, source.split(os.pathsep))):
            raise NoCredentials(f"there is no kubeconfig at {source}; name one with --kubeconfig")
        try:
            if source:
                self.namespace = self._load_kubeconfig(source)
            else:
                self.namespace = self._load_service_account()
            self._configuration.connection_pool_maxsize = 32
            self.pool: Any = self._library.client.rest.RESTClientObject(self._configuration).pool_manager
        except Exception as error:
            self.close()
            raise NoCredentials(f"cannot use {source or SERVICE_ACCOUNT}: {_without_content(error)}") from None
        self.host: str = self._configuration.host.rstrip("/")

    def _load_kubeconfig(self, path: str) -> str:
        """Load the file, and return the namespace of its current context."""
        config = self._library.config
        # The client unpacks keys into files, and would remove them only in an exit handler.
        try:
            self._key_directory = tempfile.mkdtemp(prefix="gpuvalidate-")
        except OSError:
            self._key_directory = None
        config.load_kube_config(
            path, client_configuration=self._configuration, persist_config=False, temp_file_path=self._key_directory
        )
        return str(config.list_kube_config_contexts(path)[1]["context"].get("namespace") or "")

    def _load_service_account(self) -> str:
        """Load the pod's token, and return the pod's namespace."""
        self._library.config.load_incluster_config(self._configuration)
        with open(f"{SERVICE_ACCOUNT}/namespace") as file:
            return file.read().strip()

    def headers(self) -> dict[str, str]:
        """Return the authorization headers. Ask again for each call, because tokens expire."""
        settings = self._configuration.auth_settings().values()
        return {setting["key"]: setting["value"].strip() for setting in settings if setting["value"]}

    def close(self) -> None:
        if self._key_directory:
            shutil.rmtree(self._key_directory, ignore_errors=True)


def _without_content(error: Exception) -> str:
    """Describe the error without the parser's message, which may quote a secret from the kubeconfig."""
    if mark := getattr(error, "problem_mark", None):
        return f"not valid YAML at line {mark.line + 1}"
    if isinstance(error, OSError) or type(error).__name__ == "ConfigException":
        return str(error).partition(" in {")[0]
    return "it is not a kubeconfig"
