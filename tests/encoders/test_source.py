"""Models as they are really found: in incomplete folders, and on a hub that does not always answer."""

import hashlib
import re
import shutil
from contextlib import contextmanager
from dataclasses import replace
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import pytest
import transformers
from huggingface_hub import close_session, constants, hf_hub_download

from mpd import MPDError
from mpd.encoders.checkpoint import load_checkpoint
from mpd.encoders.sentence import read_settings
from mpd.encoders.source import find_model
from mpd.storage.hub import find_folder
from tests.network.servers import serving

pytestmark = pytest.mark.slow

POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 1000000\n"


def load(model):
    return load_checkpoint(find_model(str(model)))


@pytest.mark.parametrize("kind", ["roberta", "bert", "xlm-roberta", "mpnet", "t5"])
def test_a_folder_with_no_tokenizer_is_refused(tiny_model, tmp_path, kind):
    folder = shutil.copytree(tiny_model(kind), tmp_path / kind, ignore=shutil.ignore_patterns("tokenizer*"))
    with pytest.raises(MPDError, match="has no tokenizer"):
        load(folder)


@pytest.mark.parametrize("file", ["model.safetensors", "tokenizer.json", "config.json"])
def test_a_git_lfs_pointer_is_named_if_the_model_needs_that_file(tiny_model, tmp_path, file):
    folder = shutil.copytree(tiny_model(), tmp_path / "clone")
    (folder / "tf_model.h5").write_text(POINTER)
    assert load(folder).spec.masked
    (folder / file).write_text(POINTER)
    with pytest.raises(MPDError, match=f"Git LFS pointers in place of .*{file}.*git lfs pull"):
        load(folder)


def test_damaged_weights_give_one_line(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model(), tmp_path / "model")
    (folder / "model.safetensors").write_bytes((folder / "model.safetensors").read_bytes()[:-9])
    with pytest.raises(MPDError, match=r"^Can't load the model [^\n]+$"):
        load(folder)


def test_a_slow_tokenizer_is_named(tiny_model, tmp_path):
    folder = shutil.copytree(
        tiny_model("bert"), tmp_path / "slow", ignore=shutil.ignore_patterns("tokenizer*")
    )
    transformers.ByT5Tokenizer().save_pretrained(folder)
    with pytest.raises(MPDError, match="slow tokenizer, ByT5Tokenizer"):
        load(folder)


@pytest.fixture
def hub(tiny_model, tmp_path, monkeypatch):
    """A hub on loopback with the tiny models, as tiny/KIND. Gives a table of files that it refuses."""
    refused = {}

    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            _, owner, kind, *rest = self.path.split("/", 5)
            file = Path(tiny_model(kind), rest[-1]) if owner == "tiny" else None
            content = file.read_bytes() if file and file.is_file() else b""
            absent = 404, "EntryNotFound" if file else ""
            status, code = refused.get(file and rest[-1], (200, "") if content else absent)
            self.send_response(status)
            self.send_header("X-Error-Code", code)
            self.send_header("X-Repo-Commit", "1" * 40)
            self.send_header("ETag", hashlib.sha256(content).hexdigest())
            self.send_header("Content-Length", len(content))
            self.end_headers()
            self.wfile.write(content if self.command == "GET" else b"")

        do_GET = do_HEAD

    with serving(Hub) as url:
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        close_session()  # the client reads the proxy settings once
        yield refused


def test_a_pooling_file_that_cannot_be_fetched_is_not_guessed(hub):
    source, hub["1_Pooling/config.json"] = find_model("tiny/sentence"), (403, "")
    with pytest.raises(MPDError, match=r"Can't fetch 1_Pooling/config\.json of tiny/sentence: .*403"):
        read_settings(source, has_lm_head=False)
    hub.clear()
    assert read_settings(source, has_lm_head=False).pooling == "mean"


def test_offline_only_a_masked_model_does_without_its_settings(hub, monkeypatch):
    source = find_model("tiny/roberta")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert read_settings(source, has_lm_head=True) is None
    with pytest.raises(MPDError, match=r"Can't fetch modules\.json"):
        read_settings(source, has_lm_head=False)


def test_gated_and_absent_models_are_told_apart(hub):
    hub["config.json"] = 401, "GatedRepo"
    with pytest.raises(MPDError, match="is a gated model"):
        find_model("tiny/roberta")
    for name in "other/model", "./no/such/folder":
        with pytest.raises(MPDError, match="Can't find the model"):
            find_model(name)


def fill_cache(tiny_model, kind):
    """Download a model as its first use does. Returns the spec that it must load with."""
    source, folder = find_model(f"tiny/{kind}"), Path(tiny_model(kind))
    for file in filter(Path.is_file, folder.iterdir()):
        hf_hub_download(source.path, file.name, revision=source.revision)
    read_settings(source, has_lm_head=kind != "sentence")
    return replace(load(folder).spec, model=source.name, revision=source.revision)


class RefusingProxy(BaseHTTPRequestHandler):
    def do_CONNECT(self):
        self.send_error(407)


@contextmanager
def behind_proxy(scheme):
    """Send the hub's requests to a proxy on loopback that lets none through."""
    with serving(RefusingProxy) as url, pytest.MonkeyPatch.context() as patch:
        for name in ("NO_PROXY", "no_proxy"):
            patch.setenv(name, "")
        for name in ("HTTPS_PROXY", "https_proxy"):
            patch.setenv(name, url.replace("http", scheme))
        for name in ("ENDPOINT", "HUGGINGFACE_CO_URL_TEMPLATE"):  # a proxy is asked to tunnel only for https
            patch.setattr(constants, name, getattr(constants, name).replace("http:", "https:"))
        close_session()
        try:
            yield
        finally:
            close_session()


@pytest.mark.parametrize("scheme, cause", [("http", "407"), ("socks5", "(?i)socks|Protocol")])
def test_behind_a_failing_proxy_the_cache_is_used_or_the_cause_is_named(
    hub, tiny_model, caplog, scheme, cause
):
    expected = fill_cache(tiny_model, "sentence")
    with behind_proxy(scheme):
        assert load("tiny/sentence").spec == expected
        with pytest.raises(MPDError, match=cause):
            find_model("tiny/roberta")
    assert "Using the cached copy of tiny/sentence" in caplog.text and re.search(cause, caplog.text)


def test_a_rate_limited_hub_gives_way_to_the_cache(hub, tiny_model, caplog):
    expected = fill_cache(tiny_model, "roberta")
    hub["config.json"] = 429, ""
    assert load("tiny/roberta").spec == expected
    assert re.search("Using the cached copy of tiny/roberta.*429", caplog.text)


@pytest.mark.parametrize("status", [404, 407, 429, 500])
def test_a_classifier_that_the_hub_refuses_is_reported_with_the_status(hub, status):
    hub["classifier.json"] = status, ""
    with pytest.raises(MPDError, match=f"does not exist as a folder, and .*{status}"):
        find_folder("tiny/roberta")
