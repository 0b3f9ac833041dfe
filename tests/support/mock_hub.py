"""A hub on the loopback address that serves one folder as one model."""

import hashlib
import json
import re
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl

MODEL = "acme/tiny"
COMMIT = "0123456789abcdef0123456789abcdef01234567"
WEIGHTS = "model.safetensors"


def put_in_cache(home, name, folder):
    """Makes the folder a hub model that has been downloaded."""
    entry = home / f"hub/models--{name.replace('/', '--')}"
    shutil.copytree(folder, entry / "snapshots" / COMMIT)
    (entry / "refs").mkdir()
    (entry / "refs/main").write_text(COMMIT)


class MockHub(ThreadingHTTPServer):
    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        paths = filter(Path.is_file, folder.rglob("*"))
        self.files = {str(path.relative_to(folder)): path.read_bytes() for path in paths}
        self.revisions = {"main", COMMIT}
        #: The offset that each download of the weights started at.
        self.weight_offsets = []
        #: If set, a download of the weights hangs after this many bytes.
        self.stall_after = None
        #: The Authorization headers of all requests for the model.
        self.authorizations = set()
        #: The forms that were posted to the OAuth endpoint, and the status and JSON of its reply.
        self.token_requests = []
        self.token_reply = (400, {"error": "invalid_grant"})
        self.closing = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.01,)).start()

    def server_close(self):
        self.closing.set()
        self.shutdown()
        super().server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.do_GET()

    def do_POST(self):
        form = self.rfile.read(int(self.headers["Content-Length"])).decode()
        if self.path != "/oauth/token":
            return self.reply(404, {})
        self.server.token_requests.append(dict(parse_qsl(form)))
        status, reply = self.server.token_reply
        return self.reply(status, {}, json.dumps(reply).encode())

    def do_GET(self):
        self.server.authorizations.add(self.headers.get("Authorization"))
        path = self.path.partition("?")[0]
        request = re.fullmatch(rf"(?:/api/models)?/{MODEL}/(resolve|revision)/([^/]+)/?(.*)", path)
        if not request:
            return self.reply(404, {"X-Error-Code": "RepoNotFound"})
        kind, revision, name = request.groups()
        if revision not in self.server.revisions:
            return self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        if kind == "revision":
            siblings = [{"rfilename": name} for name in self.server.files]
            return self.reply(200, {}, json.dumps({"sha": COMMIT, "siblings": siblings}).encode())
        if name not in self.server.files:
            return self.reply(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT})
        return self.send_file(name, self.server.files[name])

    def send_file(self, name, content):
        headers = {"X-Repo-Commit": COMMIT, "ETag": f'"{hashlib.sha256(content).hexdigest()}"'}
        asked = re.fullmatch(r"bytes=(\d+)-", self.headers.get("Range", ""))
        offset = int(asked[1]) if asked else 0
        if asked:
            headers["Content-Range"] = f"bytes {offset}-{len(content) - 1}/{len(content)}"
        limit = None
        if name == WEIGHTS and self.command == "GET":
            self.server.weight_offsets.append(offset)
            limit = self.server.stall_after
        self.reply(206 if asked else 200, headers, content[offset:], limit)
        if limit is not None:
            self.server.closing.wait()

    def reply(self, status, headers, body=b"", limit=None):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body[:limit])

    def log_message(self, *_):
        pass
