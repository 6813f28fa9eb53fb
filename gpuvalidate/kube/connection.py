"""Send one request to the API server, with a time limit, and try it again where that can help."""

import json
import logging
import time
from typing import TYPE_CHECKING, Any
from urllib.parse import urlencode

from msgspec import Struct

from gpuvalidate import signals
from gpuvalidate.kube.credentials import Credentials
from gpuvalidate.kube.resources import Object, Resource
from gpuvalidate.node.access.facts import Unreadable
from gpuvalidate.version import __version__

if TYPE_CHECKING:
    from tenacity import RetryCallState

log = logging.getLogger(__name__)

METHODS = {"get": "GET", "list": "GET", "watch": "GET", "create": "POST", "patch": "PATCH", "delete": "DELETE"}
TEMPORARY_STATUSES = (429, 500, 502, 503, 504)
CONNECT_SECONDS = 5
# A server that has just started refuses everyone until it has read its RBAC rules.
STARTUP_SECONDS = 15


class ApiError(Unreadable):
    """A call failed. A check that raises it is undecided. `status` is HTTP's, or 0 if no answer came."""

    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status
        self.temporary = False  # another try may succeed
        self.retry_after = 0  # seconds, if the server named them


class Request(Struct, frozen=True):
    verb: str  # as RBAC names it
    resource: Resource
    name: str = ""
    part: str = ""  # such as status or log
    query: Object = {}
    body: Object | None = None
    accept: str = "application/json, */*"
    seconds: float = 20  # the longest silence from the server

    def url_path(self) -> str:
        path = self.resource.path(self.name, self.part)
        if parameters := urlencode({key: value for key, value in self.query.items() if value}):
            return f"{path}?{parameters}"
        return path

    def headers(self) -> dict[str, str]:
        content_type = "application/json"
        if self.verb == "patch":
            content_type = "application/strategic-merge-patch+json"
        headers = {"Accept": self.accept, "Content-Type": content_type, "User-Agent": f"gpuvalidate/{__version__}"}
        if self.verb == "list":  # 5,000 Nodes are over 100 MB of JSON
            headers["Accept-Encoding"] = "gzip"
        return headers


class Connection:
    """Raises NoCredentials. Threads may share one."""

    def __init__(self, kubeconfig: str | None = None, retry_seconds: float = 10) -> None:
        self._credentials = Credentials(kubeconfig)
        self.host = self._credentials.host
        self.namespace = self._credentials.namespace  # of the pod or the kubeconfig's context; may be empty
        self.retry_seconds = retry_seconds  # for how long a call is tried again
        self.calls = 0
        self.closed = False
        self._ever_answered = False
        self._last_outage = -float("inf")

    def close(self) -> None:
        self.closed = True
        self._credentials.close()

    def send(self, request: Request, retry_seconds: float | None = None) -> Any:
        """Return urllib3's response, which is read whole unless the verb is watch. Raises ApiError."""
        import tenacity

        limit = self.retry_seconds
        if retry_seconds is not None:
            limit = retry_seconds
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(lambda error: isinstance(error, ApiError) and error.temporary),
            wait=_seconds_until_next_try,
            stop=lambda state: self._must_give_up(state, limit),
            sleep=self._sleep_between_tries,
            reraise=True,
        )
        return retrying(self._send_once, request)

    def sleep(self, seconds: float) -> bool:
        """Sleep. Return False if a signal, or closing, cut it short."""
        until = time.monotonic() + seconds
        while not self._interrupted():
            left = until - time.monotonic()
            if left <= 0:
                return True
            time.sleep(min(left, 0.1))
        return False

    def _interrupted(self) -> bool:
        return bool(signals.received()) or self.closed

    def _must_give_up(self, state: "RetryCallState", limit: float) -> bool:
        if not self._ever_answered:  # more likely a wrong address than a restart
            limit = min(limit, CONNECT_SECONDS)
        return self._interrupted() or time.monotonic() - state.start_time + state.upcoming_sleep > limit

    def _sleep_between_tries(self, seconds: float) -> None:
        if not self.sleep(seconds):
            raise ApiError(f"stopped while waiting for the API server at {self.host}")

    def _send_once(self, request: Request) -> Any:
        """Send the request without retrying, and return urllib3's response. Raises ApiError."""
        import urllib3

        method = METHODS[request.verb]
        path = request.url_path()
        body = None
        if request.body is not None:
            body = json.dumps(request.body)
        log.debug("%s %s", method, path)
        self.calls += 1
        try:
            response = self._credentials.pool.request(
                method,
                self.host + path,
                body=body,
                headers=request.headers() | self._credentials.headers(),
                timeout=urllib3.Timeout(connect=CONNECT_SECONDS, read=request.seconds),
                retries=False,
                preload_content=request.verb != "watch",
            )
            self._ever_answered = True
            if response.status >= 300:
                raise self._refused(request, response)
        except (urllib3.exceptions.HTTPError, OSError) as cause:
            raise self._unreachable(cause) from None
        return response

    def _refused(self, request: Request, response: Any) -> ApiError:
        """Return the error for this response, marked as temporary if another try may succeed."""
        error = ApiError(_describe_refusal(request, response), response.status)
        just_started = time.monotonic() - self._last_outage < STARTUP_SECONDS
        error.temporary = response.status in TEMPORARY_STATUSES or (just_started and response.status in (401, 403))
        retry_after = response.headers.get("Retry-After", "")
        if retry_after.isdecimal():
            error.retry_after = int(retry_after)
        return error

    def _unreachable(self, cause: Exception) -> ApiError:
        reason = getattr(cause.__cause__, "strerror", None) or str(cause).rpartition("): ")[2] or type(cause).__name__
        error = ApiError(f"cannot reach the API server at {self.host}: {reason}")
        if "certificate" not in str(cause).lower():
            error.temporary = True
            self._last_outage = time.monotonic()
        return error


def _seconds_until_next_try(state: "RetryCallState") -> float:
    """Return a growing pause with jitter, or the server's Retry-After if that is longer."""
    import tenacity

    backoff = tenacity.wait_exponential(multiplier=0.1, max=3)(state) * tenacity.wait_random(1, 1.5)(state)
    error = state.outcome and state.outcome.exception()
    if isinstance(error, ApiError):
        return max(backoff, error.retry_after)
    return backoff


def _describe_refusal(request: Request, response: Any) -> str:
    """Return an error response in words. For a missing permission, it names the verb and resource."""
    if response.status == 401:
        return "the API server does not accept these credentials; have they expired?"
    try:
        message = str(json.loads(response.data)["message"])[:600]
    except (ValueError, KeyError, TypeError):
        message = f"HTTP status {response.status}"
    resource = request.resource.describe(request.part)
    if response.status == 403 and f"cannot {request.verb} resource" in message:
        user = message.partition('User "')[2].partition('"')[0]
        return f"missing permission: {user or 'this account'} may not {request.verb} {resource}"
    return f"cannot {request.verb} {resource}: {message}"
