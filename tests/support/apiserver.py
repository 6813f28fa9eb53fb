"""A small Kubernetes API server in this process, for quick tests. tests/e2e has the real one.

with ApiServer(tmp_path) as server:
    server.add("nodes", gpu_node("gpu-1"))
    server.allow = {"get nodes", "patch nodes/status"}  # default: everything
    server.on_create["pods"] = lambda pod: pod.update(status=exited(0, "PASS"))
    ...  # --kubeconfig server.kubeconfig, or KUBECONFIG
"""

import contextlib
import copy
import json
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

ROUTE = re.compile(r"/(?:api/v1|apis/[^/]+/[^/]+)(?:/namespaces/([^/]+))?/([^/]+)(?:/([^/]+))?(?:/([^/]+))?")


def gpu_node(name, gpus=2, labels=(), ready=True, resource="nvidia.com/gpu", allocatable=None, taints=()):
    return {
        "metadata": {"name": name, "labels": dict(labels)},
        "spec": {"taints": list(taints)},
        "status": {
            "capacity": {resource: str(gpus)} if resource else {},
            "allocatable": {resource: str(gpus if allocatable is None else allocatable)} if resource else {},
            "conditions": [{"type": "Ready", "status": str(ready), "message": "" if ready else "kubelet is down"}],
        },
    }


def exited(code, message="", reason=None):
    """The status of a pod whose container has ended."""
    state = {"exitCode": code, "message": message, "reason": reason or ("Error" if code else "Completed")}
    return {"phase": "Failed" if code else "Succeeded", "containerStatuses": [{"state": {"terminated": state}}]}


def waiting(reason, message=""):
    return {"phase": "Pending", "containerStatuses": [{"state": {"waiting": {"reason": reason, "message": message}}}]}


class ApiServer:
    def __init__(self, folder, namespace="gpuvalidate"):
        self.objects = {}  # (resource, namespace, name) -> object
        self.calls = []  # "VERB RESOURCE"
        self.allow = None
        self.faults = []  # statuses for the next calls; None drops the connection
        self.on_create = {}  # resource -> function that sees, and may change, the new object
        self.before = lambda call: None  # runs before each call
        self.logs = {}  # a pod's name -> text
        self._history, self._oldest, self._epoch = [], 0, 0
        self._changed = threading.Condition()
        self._http = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._http.owner, self._http.handle_error = self, lambda *_: None
        self.kubeconfig = folder / "kubeconfig"
        config = {
            "current-context": "test",
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test", "namespace": namespace}}],
            "clusters": [{"name": "test", "cluster": {"server": f"http://127.0.0.1:{self._http.server_port}"}}],
            "users": [{"name": "test", "user": {"token": "test-token"}}],
        }
        self.kubeconfig.write_text(json.dumps(config))

    def __enter__(self):
        threading.Thread(target=self._http.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.expire_watches()
        self._http.shutdown()
        self._http.server_close()

    def add(self, resource, item, namespace=""):
        """Add or replace an object."""
        metadata = item["metadata"]
        metadata |= {"namespace": namespace} if namespace else {}
        metadata.setdefault("uid", f"uid-{metadata['name']}")
        metadata.setdefault("creationTimestamp", time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()))
        with self._changed:
            self.objects[resource, metadata.get("namespace", ""), metadata["name"]] = item
            self._record(resource, "MODIFIED", item)
        return item

    def remove(self, resource, name, namespace=""):
        with self._changed:
            self._record(resource, "DELETED", item := self.objects.pop((resource, namespace, name)))
            for key, owned in list(self.objects.items()):
                if any(o["uid"] == item["metadata"]["uid"] for o in owned["metadata"].get("ownerReferences", ())):
                    self.remove(key[0], key[2], key[1])

    def all(self, resource):
        with self._changed:
            return [item for key, item in self.objects.items() if key[0] == resource]

    def node(self, name):
        return self.objects["nodes", "", name]

    def expire_watches(self):
        """End every watch, and forget the history that would resume it."""
        with self._changed:
            self._history.append(("", "", {}))
            self._oldest, self._epoch = len(self._history), self._epoch + 1
            self._changed.notify_all()

    def _record(self, resource, kind, item):
        item["metadata"]["resourceVersion"] = str(len(self._history) + 1)
        self._history.append((resource, kind, copy.deepcopy(item)))
        self._changed.notify_all()

    def _events(self, resource, namespace, query):
        position, epoch = int(query["resourceVersion"]), self._epoch
        if position < self._oldest:
            yield {"type": "ERROR", "object": {"code": 410, "message": "too old resource version"}}
            return
        while True:
            with self._changed:
                self._changed.wait_for(lambda seen=position: len(self._history) > seen)
                if self._epoch != epoch:
                    return
                news, position = self._history[position:], len(self._history)
            for kind_of, kind, item in news:
                if kind_of == resource and _selected(item, namespace, query):
                    yield {"type": kind, "object": item}

    def _answer(self, verb, namespace, resource, name, part, query, body):
        if verb == "list":
            items = [item for item in self.all(resource) if _selected(item, namespace, query)]
            start = int(query.get("continue", 0))
            end = start + int(query.get("limit", len(items)))
            metadata = {"resourceVersion": str(len(self._history)), "continue": str(end) if items[end:] else ""}
            return 200, {"metadata": metadata, "items": items[start:end]}
        if verb == "create":
            if (resource, namespace, body["metadata"]["name"]) in self.objects:
                return 409, {"message": "already exists"}
            self.on_create.get(resource, lambda _: None)(self.add(resource, body, namespace))
            return 201, self.add(resource, body, namespace)
        if not (item := self.objects.get((resource, namespace, name))):
            return 404, {"message": f'{resource} "{name}" not found'}
        if verb == "delete":
            self.remove(resource, name, namespace)
        elif verb == "patch":
            if body.get("metadata", {}).get("resourceVersion") not in (None, item["metadata"]["resourceVersion"]):
                return 409, {"message": "the object has been modified"}
            body.pop("spec" if part == "status" else "status", None)
            self.add(resource, _merged(item, body), namespace)
        elif part == "log":
            if len(item.get("spec", {}).get("containers", ())) > 1 and "container" not in query:
                return 400, {"message": "a container name must be specified"}
            return (200, self.logs[name]) if name in self.logs else (400, {"message": "no log"})
        return 200, item


def _merged(item, patch):
    for key, value in patch.items():
        if value is None:
            item.pop(key, None)
        elif key == "conditions":
            by_type = {each["type"]: each for each in item.get(key, []) + value}
            item[key] = [each for each in by_type.values() if each.get("$patch") != "delete"]
        else:
            item[key] = _merged(item.get(key, {}), value) if isinstance(value, dict) else value
    return item


def _selected(item, namespace, query):
    def field(path):
        value = item
        for key in path.split("."):
            value = (value or {}).get(key)
        return value

    def holds(selector, look):
        terms = (re.fullmatch(r"([^!=]+)(!?=?)=?(.*)", term).groups() for term in selector.split(",") if term)
        return all((look(key) == value) == (op == "=") if op else look(key) is not None for key, op, value in terms)

    return (
        namespace in ("", item["metadata"].get("namespace"))
        and holds(query.get("labelSelector", ""), item["metadata"].get("labels", {}).get)
        and holds(query.get("fieldSelector", ""), field)
    )


class _Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def serve(self):
        server, url = self.server.owner, urlsplit(self.path)
        namespace, resource, name, part = ROUTE.fullmatch(url.path).groups("")
        query = dict(parse_qsl(url.query))
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
        verbs = {"GET": "get" if name else "watch" if "watch" in query else "list", "POST": "create", "PATCH": "patch"}
        verb = verbs.get(self.command, "delete")
        call = f"{verb} {resource}{part and f'/{part}'}"
        server.calls.append(call)
        server.before(call)
        with contextlib.suppress(IndexError):
            if status := server.faults.pop(0):
                return self.reply(status, {"message": "try again later"})
            self.close_connection = True
            return None
        if self.headers.get("Authorization") != "Bearer test-token":
            return self.reply(401, {"message": "Unauthorized"})
        if server.allow is not None and call not in server.allow:
            return self.reply(403, {"message": f'forbidden: User "test" cannot {verb} resource "{resource}"'})
        if verb == "watch":
            return self.stream(server._events(resource, namespace, query))
        with server._changed:
            return self.reply(*server._answer(verb, namespace, resource, name, part, query, body))

    do_GET = do_POST = do_PATCH = do_DELETE = serve

    def reply(self, status, content):
        data = (content if isinstance(content, str) else json.dumps(content)).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def stream(self, events):
        self.send_response(200)
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        for event in events:
            line = json.dumps(event).encode() + b"\n"
            self.wfile.write(b"%x\r\n%s\r\n" % (len(line), line))
        self.wfile.write(b"0\r\n\r\n")

    def log_message(self, *_):
        pass
