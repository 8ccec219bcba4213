"""Downloads, from a server on this machine that answers as the hub does."""

import hashlib
import http.server
import threading
from functools import partial

import pytest

from neonish.models import fine_tune, pretrained
from neonish.models.hub import PretrainedInfo, fetch
from tests.finetuning.samples import library_tokenizer, reviews
from tests.pretrained import tiny
from tests.pretrained.published import published

OLD, NEW = "1" * 40, "2" * 40
REVISIONS = {"v1": OLD, OLD: OLD, "main": NEW, NEW: NEW}
ERRORS = {"gated": (401, "GatedRepo"), "misspelt": (401, "RepoNotFound"), "banned": (403, "")}


@pytest.fixture
def hub(cpu, tmp_path, monkeypatch):
    """Serves tmp_path/COMMIT as the repository a/model. Returns the paths that are asked for."""
    import huggingface_hub

    asked = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            asked.append(self.path)
            _, _, name, _, revision, file = self.path.split("/")
            path = tmp_path / REVISIONS.get(revision, "") / file
            status, code = ERRORS.get(name, (200, ""))
            if status == 200 and not path.exists():
                status, code = 404, "EntryNotFound" if revision in REVISIONS else "RevisionNotFound"
            body = path.read_bytes() if status == 200 else b""
            self.send_response(status)
            self.send_header("X-Error-Code", code)
            self.send_header("X-Repo-Commit", REVISIONS.get(revision, NEW))
            self.send_header("ETag", hashlib.sha1(body).hexdigest())
            self.send_header("Content-Length", len(body))
            self.end_headers()
            return body

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *args):
            pass

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    # With telemetry, the client would also make a request of its own to the real hub.
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as web:
        url = f"http://127.0.0.1:{web.server_port}"
        assert huggingface_hub.hf_hub_url("a/b", "config.json", endpoint=url).startswith(url)
        options = {"token": False, "endpoint": url}
        download = partial(huggingface_hub.hf_hub_download, **options)
        monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
        threading.Thread(target=web.serve_forever, args=(0.01,), daemon=True).start()
        yield asked
        web.shutdown()


@pytest.mark.filterwarnings("error")
def test_a_revision_is_loaded_from_one_commit_and_then_from_the_cache(hub, tmp_path, monkeypatch):
    old = tiny.write(tmp_path / OLD, "LlamaForCausalLM", shard_size="8KB")
    new = tiny.write(tmp_path / NEW, "LlamaForCausalLM", num_hidden_layers=1)
    assert len(list((tmp_path / OLD).glob("*.safetensors"))) > 2
    tiny.assert_agrees(model := pretrained("a/model", revision="v1"), old)
    assert all(OLD in path for path in hub if not path.endswith("/config.json"))
    assert PretrainedInfo.of(model).revision == OLD
    tiny.assert_agrees(pretrained("a/model"), new)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    tiny.assert_agrees(pretrained("a/model", revision="v1"), old)


def test_a_file_that_an_outage_hides_is_named(hub, tmp_path, monkeypatch):
    tiny.write(tmp_path / NEW, "BertModel")
    published("a/model")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.warns(UserWarning, match=r"without these files, if it has them: tokenizer\.json"):
        pretrained("a/model")


def test_fine_tuning_warns_of_an_outage_once(hub, tmp_path, monkeypatch):
    tiny.write(tmp_path / NEW, "BertModel")
    library_tokenizer().save(str(tmp_path / NEW / "tokenizer.json"))
    for file in ("config.json", "model.safetensors", "tokenizer.json"):
        fetch("a/model", file)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.warns(UserWarning, match="cannot be reached") as warned:
        fine_tune("a/model", reviews(20), epochs=0)
    assert len(warned) == 1


@pytest.mark.parametrize(
    "name, revision, message",
    [
        ("a/gated", None, "a/gated is gated: ask for access"),
        ("a/misspelt", None, "no repository a/misspelt: check its spelling"),
        ("a/model", "v2", "a/model has no revision 'v2'"),
        ("a/model", None, "a/model has no config.json"),
        ("a/banned", None, "did not give config.json of a/banned: 403"),
    ],
)
def test_each_failure_has_its_message(hub, name, revision, message):
    with pytest.raises(OSError, match=message):
        pretrained(name, revision=revision)


def test_an_outage_has_its_message_and_alone_skips_a_test(hub, monkeypatch):
    with pytest.raises(FileNotFoundError):
        published("a/misspelt")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(pytest.skip.Exception, match=r"cannot be reached for config\.json of a/far"):
        published("a/far")


def test_a_refused_setting_downloads_no_weights(hub, tmp_path):
    tiny.write(tmp_path / NEW, "BertModel")
    tiny.reconfigure(tmp_path / NEW, hidden_act="mish")
    with pytest.raises(ValueError, match="hidden_act='mish'"):
        pretrained("a/model")
    assert hub and not any("safetensors" in path for path in hub)


def test_a_path_is_not_sent_to_the_hub_and_has_no_revision(hub, tmp_path):
    with pytest.raises(FileNotFoundError, match="is not a folder, nor an owner/name"):
        pretrained(str(tmp_path / "missing"))
    with pytest.raises(ValueError, match="is a folder, which has no revision 'v1'"):
        pretrained(tmp_path, revision="v1")
    assert not hub
