"""Data tests keep to their own folders and their own server."""

import http.server
import threading
import urllib.request

import pytest


@pytest.fixture(autouse=True)
def isolated(tmp_path_factory, monkeypatch):
    """A fresh cache for archives and downloads, and no address but this machine's."""
    cache = tmp_path_factory.mktemp("cache")
    monkeypatch.setattr("neonish.data.download.user_cache", lambda: cache)
    monkeypatch.delenv("NEONISH_DATA", raising=False)
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def local_only(url, **options):
        assert url.startswith("http://127.0.0.1:"), f"a test asked for {url}"
        return direct.open(url, **options)

    monkeypatch.setattr(urllib.request, "urlopen", local_only)
    return cache


@pytest.fixture
def server():
    """Serves `.files`, a dict of contents by name, at `.url`. `.missing_bytes` cuts replies."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            web.requests.append(self.path)
            if (content := web.files.get(self.path[1:])) is None:
                return self.send_error(404)
            self.send_response(200)
            self.send_header("Content-Length", str(len(content) + web.missing_bytes))
            self.end_headers()
            self.wfile.write(content)

        def log_message(self, *args):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as web:
        web.files, web.requests, web.missing_bytes = {}, [], 0
        web.url = f"http://127.0.0.1:{web.server_port}/"
        threading.Thread(target=web.serve_forever, args=(0.01,), daemon=True).start()
        yield web
        web.shutdown()
