import gzip
import hashlib
import os
import random

import pytest

from neonish.data import download
from neonish.data.download import Published

KIB = 1024
CONTENT = gzip.compress(random.Random(0).randbytes(400 * KIB))


@pytest.fixture
def file(server):
    server.files = {"f": CONTENT, "moved": CONTENT}
    return Published(server.url + "f", hashlib.md5(CONTENT).hexdigest())


@pytest.mark.parametrize(
    "script, starts",
    [
        ([{"status": 308, "headers": {"Location": "/moved"}}], [0, 0]),
        ([{"status": 503}, {"status": 429}, {"status": 500}], [0] * 4),
        ([{"cut": 64 * KIB}] * 5, [0, 64, 128, 192, 256, 320]),
        ([{"cut": 64 * KIB}, {"status": 302, "headers": {"Location": "/moved"}}], [0, 64, 64]),
        ([{"cut": 64 * KIB}, {"status": 200}], [0, 64]),
        ([{"cut": 64 * KIB}, {"status": 416}], [0, 64, 0]),
        ([{"headers": {"Content-Encoding": "gzip"}}], [0]),
    ],
    ids=["308", "busy", "cut", "cut-and-moved", "no-ranges", "bad-range", "called-an-encoding"],
)
def test_a_download_overcomes(file, server, tmp_path, script, starts):
    server.script = list(script)
    assert file.obtain(tmp_path).read_bytes() == CONTENT
    assert [start / KIB for _, start in server.requests] == starts
    assert os.listdir(tmp_path) == ["f"]


def test_the_next_run_resumes(file, server, tmp_path):
    server.script = [{"cut": 128 * KIB}, *[{"status": 503}] * 3]
    with pytest.raises(OSError, match=r"f is missing.*503"):
        file.obtain(tmp_path)
    assert not (tmp_path / "f").exists()
    assert file.obtain(tmp_path).read_bytes() == CONTENT
    assert server.requests[4:] == [("/f", 128 * KIB)] and os.listdir(tmp_path) == ["f"]


@pytest.mark.parametrize(
    "files, message",
    [({"f": b"wrong"}, "not the published"), ({}, "404 Not Found"), ({"f": bytes(11)}, "larger")],
)
def test_a_hopeless_download_is_tried_once_and_leaves_nothing(
    file, server, tmp_path, monkeypatch, files, message
):
    monkeypatch.setattr(download, "MAX_DOWNLOAD_BYTES", 10)
    server.files = files
    with pytest.raises((ValueError, OSError), match=message):
        file.obtain(tmp_path)
    assert len(server.requests) == 1 and not os.listdir(tmp_path)


def test_the_cap_holds_without_a_declared_length(file, server, tmp_path, monkeypatch):
    monkeypatch.setattr(download, "MAX_DOWNLOAD_BYTES", 100 * KIB)
    server.script = [{"headers": {"Content-Length": None}}]
    with pytest.raises(OSError, match="larger than 102,400 bytes"):
        file.obtain(tmp_path)
    assert not os.listdir(tmp_path)
