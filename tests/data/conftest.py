"""Data tests keep to their own folders and their own server."""

import http.server
import threading

import pytest
import requests


@pytest.fixture(autouse=True)
def isolated(tmp_path_factory, monkeypatch):
    """A fresh cache for archives and downloads, and no address but this machine's."""
    cache = tmp_path_factory.mktemp("cache")
    monkeypatch.setattr("neonish.data.download.user_cache", lambda: cache)
    monkeypatch.setattr("neonish.data.archives.user_cache", lambda: cache)
    monkeypatch.setattr("neonish.data.download.RETRY_WAITS_S", (0, 0, 0))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.delenv("NEONISH_DATA", raising=False)
    send = requests.Session.send

    def local_only(session, request, **options):
        assert request.url.startswith("http://127.0.0.1:"), f"a test asked for {request.url}"
        return send(session, request, **options)

    monkeypatch.setattr(requests.Session, "send", local_only)
    return cache


@pytest.fixture
def server():
    """Serves `.files`, a dict of contents by name, at `.url`, with ranges.

    Each entry of `.script` changes one reply: its `status`, its `headers`, or where it is `cut`.
    """

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            start = int(self.headers.get("Range", "bytes=0-")[6:-1])
            web.requests.append((self.path, start))
            step = web.script.pop(0) if web.script else {}
            if (content := web.files.get(self.path[1:])) is None:
                return self.send_error(404)
            self.send_response(status := step.get("status", 206 if start else 200))
            body = {200: content, 206: content[start:]}.get(status, b"")
            headers = {"Content-Length": len(body)} | step.get("headers", {})
            if status == 206:
                headers["Content-Range"] = f"bytes {start}-{len(content) - 1}/{len(content)}"
            for name, value in headers.items():
                if value is not None:
                    self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(body[: step.get("cut")])

        def log_message(self, *args):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as web:
        web.files, web.requests, web.script = {}, [], []
        web.url = f"http://127.0.0.1:{web.server_port}/"
        threading.Thread(target=web.serve_forever, args=(0.01,), daemon=True).start()
        yield web
        web.shutdown()
