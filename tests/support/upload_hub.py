"""A hub on the loopback address that takes uploads from huggingface_hub."""

import base64
import json
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

USER = "ann"
TOKEN = "hf_mock"


@dataclass
class Repository:
    private: bool
    files: dict = field(default_factory=dict)
    commits: int = 0


class UploadHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        #: The environment of a user who is logged in to it.
        self.variables = {
            "HF_ENDPOINT": self.url,
            "HF_TOKEN": TOKEN,
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_XET": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_DISABLE_UPDATE_CHECK": "1",
        }
        self.repositories = {}
        self.role = "write"
        self.refuses_commits = False
        threading.Thread(target=self.serve_forever, args=(0.01,)).start()

    def server_close(self):
        self.shutdown()
        super().server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, reply = self.answer(self.path.partition("?")[0], body)
        content = json.dumps(reply).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", len(content))
        if status == 404:
            self.send_header("X-Error-Code", "RepoNotFound")
        self.end_headers()
        self.wfile.write(content)

    def do_POST(self):
        self.do_GET()

    def answer(self, path, body):
        hub = self.server
        if self.headers.get("Authorization") != f"Bearer {TOKEN}":
            return 401, {"error": "Invalid credentials in Authorization header"}
        if path == "/api/whoami-v2":
            auth = {"accessToken": {"role": hub.role}}
            return 200, {"name": USER, "orgs": [{"name": "acme"}], "auth": auth}
        if path == "/api/validate-yaml":
            return 200, {}
        if path == "/api/repos/create":
            return self.create(json.loads(body))
        request = re.fullmatch(r"/api/models/([^/]+/[^/]+)(?:/(\w+)/main)?", path)
        if not request or request[1] not in hub.repositories:
            return 404, {"error": "Repository not found"}
        return self.use(request[1], request[2], body)

    def create(self, request):
        name = f"{request.get('organization') or USER}/{request['name']}"
        is_new = name not in self.server.repositories
        private = request.get("visibility") == "private" or request.get("private", False)
        self.server.repositories.setdefault(name, Repository(private))
        return 200 if is_new else 409, {"url": f"{self.server.url}/{name}"}

    def use(self, name, action, body):
        repository = self.server.repositories[name]
        if action == "tree":
            return 200, [
                {"type": "file", "path": p, "size": 1, "oid": ""} for p in repository.files
            ]
        if action == "preupload":
            mode = {"uploadMode": "regular", "shouldIgnore": False}
            return 200, {"files": [{"path": f["path"]} | mode for f in json.loads(body)["files"]]}
        if action != "commit":
            return 200, {"id": name, "private": repository.private}
        if self.server.refuses_commits:
            return 403, {"error": "The storage limit is reached"}
        for line in map(json.loads, body.splitlines()):
            if line["key"] == "file":
                repository.files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            elif line["key"] == "deletedFile":
                del repository.files[line["value"]["path"]]
        repository.commits += 1
        return 200, {"commitUrl": f"{self.server.url}/{name}/commit/1", "commitOid": "1" * 40}

    def log_message(self, *_):
        pass
