"""What `cluster` must know of the config that each node's run reads from --config-map."""

from gpuvalidate.errors import UsageError
from gpuvalidate.kube.api import Api
from gpuvalidate.kube.resources import CONFIG_MAPS
from gpuvalidate.options.config import Config
from gpuvalidate.options.table import RUN

KEY = "config.yaml"


def load_test_in(api: Api, namespace: str, config_map: str) -> float:
    """Return the duration of the load test that the ConfigMap asks for, or 0. Raises ApiError.

    A ConfigMap that is missing or wrong gives 0: each node reports that, and runs no test.
    """
    found = api.get(CONFIG_MAPS.within(namespace), config_map) or {}
    config = Config(KEY, text=found.get("data", {}).get(KEY, ""))
    try:
        return float(RUN["load-test"].value_of(config.values.get("load-test", "0"), KEY))
    except UsageError:
        return 0
