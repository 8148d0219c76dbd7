"""Serves the folders under one root as the Hub's repositories, on loopback."""

import contextlib
import hashlib
import http.server
import json
import re
import threading
from urllib.parse import unquote, urlsplit

COMMIT = "c0" * 20
_ROUTE = re.compile(
    r"(?P<api>/api/models)?/(?P<repository>[^/]+/[^/]+)(/(?P<verb>\w+)/(?P<revision>[^/]+)/?(?P<path>.*))?"
)


class _Handler(http.server.BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        asked = _ROUTE.fullmatch(unquote(urlsplit(self.path).path))
        if not asked or not (folder := self.server.root / asked["repository"]).is_dir():
            return self._missing("RepoNotFound")
        if asked["revision"] not in (None, "main", COMMIT):
            return self._missing("RevisionNotFound")
        files = {file.relative_to(folder).as_posix(): file.read_bytes() for file in folder.rglob("*") if file.is_file()}
        tags = {name: hashlib.sha1(content).hexdigest() for name, content in files.items()}
        if not asked["api"]:
            if (name := asked["path"]) not in files:
                return self._missing("EntryNotFound")
            self.server.fetched.add(name)
            return self._send(200, files[name], {"ETag": f'"{tags[name]}"'})
        body = {"id": asked["repository"], "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}
        if asked["verb"] == "tree":
            names = [name for name in files if name.startswith(asked["path"])]
            body = [{"type": "file", "path": name, "size": len(files[name]), "oid": tags[name]} for name in names]
        return self._send(200, json.dumps(body).encode(), {}) if body else self._missing("EntryNotFound")

    do_HEAD = do_GET

    def _missing(self, code):
        self._send(404, b"{}", {"X-Error-Code": code})

    def _send(self, status, body, headers):
        self.send_response(status)
        for name, value in {"Content-Length": str(len(body)), "X-Repo-Commit": COMMIT, **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")


@contextlib.contextmanager
def mock_hub(root):
    """Yields the server. A new process reaches it, and no other, with its `environment`."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.root = root
        server.fetched = set()
        server.environment = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HUB_CACHE": str(root / "cache"),
            "HF_HUB_OFFLINE": "0",
            "NO_PROXY": "127.0.0.1",
            **dict.fromkeys(("HF_HUB_DISABLE_TELEMETRY", "HF_HUB_DISABLE_XET", "DISABLE_SAFETENSORS_CONVERSION"), "1"),
        }
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
