"""Classifiers by their names on the Hugging Face hub, through its own client and a hub on loopback."""

import hashlib
import json
import os
import shutil
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from mpd.manifest import read_manifest, write_manifest
from mpd.storage.saving import save_classifier
from tests.stored_folders import FORMAT_1, cascade

COMMIT = "1234567890" * 4
LOAD_EACH = """
import json, sys
from mpd.errors import MPDError
from mpd.storage.loading import load_classifier
def answer(name):
    try:
        return load_classifier(name).score(["rain storm", "goal"]).records()
    except MPDError as error:
        return str(error)
print(json.dumps({name: answer(name) for name in sys.argv[1:]}))
"""


class Hub(BaseHTTPRequestHandler):
    """Serves /OWNER/NAME/resolve/REVISION/FILE from the folder NAME."""

    def do_HEAD(self):
        self.server.asked.append(self.path)
        _, _, name, _, revision, file = self.path.split("/", 5)
        path = self.server.root / name / file
        found = {
            "RepoNotFound": (self.server.root / name).exists(),
            "RevisionNotFound": revision in ("main", "v1", COMMIT),
            "EntryNotFound": path.is_file(),
        }
        error = next((code for code, there in found.items() if not there), None)
        content = b"" if error else path.read_bytes()
        self.send_response(404 if error else 200)
        self.send_header(*("X-Error-Code", error) if error else ("ETag", hashlib.sha256(content).hexdigest()))
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    do_GET = do_HEAD

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.root, server.asked = tmp_path / "hub", []
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def load_each(names, port, work):
    """In a process of its own, since the hub's client reads its settings once."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    settings = {"HF_ENDPOINT": f"http://127.0.0.1:{port}", "HF_HOME": str(work / "home"), "no_proxy": "*"}
    settings["HF_HUB_DISABLE_TELEMETRY"] = "1"
    command = [sys.executable, "-c", LOAD_EACH, *names]
    return json.loads(subprocess.check_output(command, env=kept | settings, cwd=work))


@pytest.mark.slow
def test_a_repository_loads_then_loads_offline_and_every_miss_names_its_cause(hub, tmp_path):
    save_classifier(model := cascade("plain", "two-encoders"), hub.root / "topics")
    (hub.root / "model").mkdir()
    shutil.copytree(FORMAT_1 / "plain", hub.root / "half", ignore=shutil.ignore_patterns("tokenizer.json"))
    manifest = shutil.copytree(FORMAT_1 / "plain", hub.root / "remote") / "classifier.json"
    values = read_manifest(manifest, 1)
    values["readers"][0]["encoder"] = f"http://127.0.0.1:{hub.server_port}/encoder"
    write_manifest(manifest, 1, {name: values[name] for name in values if name != "hash"}, [])
    (tmp_path / "models").mkdir()
    misses = {
        "team/tpoics": "no such repository",
        "team/topics@v2": "no revision v2",
        "team/model": "has no classifier.json",
        "team/half": "encoder/tokenizer.json",
        "team/remote": "would send your texts",
        **dict.fromkeys(["typo", "models/typo", "./team/typo"], "typo does not exist. Make one"),
    }
    expected = model.score(["rain storm", "goal"]).records()

    found = load_each(["team/topics", "team/topics@v1", *misses], hub.server_port, tmp_path)
    assert found["team/topics"] == found["team/topics@v1"] == expected
    assert {name: found[name] for name, cause in misses.items() if cause not in found[name]} == {}
    assert not any("typo" in path or path.startswith("/encoder") for path in hub.asked)

    with socket.socket() as deaf:  # a port of ours on which nothing listens
        deaf.bind(("127.0.0.1", 0))
        found = load_each(["team/topics", "team/other"], deaf.getsockname()[1], tmp_path)
    assert found["team/topics"] == expected and "can't be reached" in found["team/other"]
