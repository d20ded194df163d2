"""Datasets by their Hub name, from a mock of the Hub on loopback."""

import hashlib
import json
import os
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests import writers
from tests.conftest import python
from tests.writers import random_episodes


def digest(content):
    return hashlib.sha1(content).hexdigest()


class Hub(BaseHTTPRequestHandler):
    """The server's `revisions` holds each one's files; its `refusal`, if any, is a status and an error code."""

    def do_GET(self):
        asked = re.search(r"/(resolve|tree|revision)/([^/?]+)/?([^?]*)", self.path)
        kind, revision, name = asked.groups() if asked else ("revision", "main", "")
        commits = {digest(tag.encode()): files for tag, files in self.server.revisions.items()}
        commit = revision if revision in commits else digest(revision.encode())
        if self.server.refusal or commit not in commits:
            status, code = self.server.refusal or (404, "RevisionNotFound")
            return self.reply(status, b"{}", {"X-Error-Code": code})
        files = commits[commit]
        if kind == "resolve":
            self.server.fetched.append(name)
            return self.reply(200, files[name], {"X-Repo-Commit": commit, "ETag": digest(files[name])})
        tree = [{"type": "file", "path": n, "size": len(c), "oid": digest(c)} for n, c in files.items()]
        info = {"id": "lab/arm", "sha": commit, "siblings": [{"rfilename": n} for n in files]}
        return self.reply(200, json.dumps(tree if kind == "tree" else info).encode(), {})

    do_HEAD = do_GET

    def reply(self, status, body, headers):
        self.send_response(status)
        for header in (headers | {"Content-Length": len(body)}).items():
            self.send_header(*header)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path_factory):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        server.revisions, server.refusal, server.fetched = {}, None, []
        server.env = os.environ | {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path_factory.mktemp("cache")),
            "HF_HUB_DISABLE_XET": "1",
        }
        yield server
        server.shutdown()


def contents(root):
    return {file.relative_to(root).as_posix(): file.read_bytes() for file in root.rglob("*") if file.is_file()}


def shown(hub, expression):
    """An `expression` of the dataset `data`, or the error that loading it gives."""
    code = f"""
import kinelex
try:
    data = kinelex.load_dataset('lab/arm')
    print({expression})
except kinelex.KinelexError as error:
    print(error)
"""
    return python(code, env=hub.env).strip()


@pytest.mark.parametrize(
    ("name", "camera", "actions", "frames"),
    [
        ("pusht_lerobot_v3", "observation.image", (895, 2), (118, 96, 96, 3)),
        ("gr1_pick_place", "observation.images.ego_view", (2096, 44), (470, 256, 256, 3)),
        ("bridge_rlds", "observation/image_0", (250, 7), (10, 64, 64, 3)),
    ],
)
def test_only_the_files_needed_are_fetched(shared, hub, name, camera, actions, frames):
    hub.revisions["main"] = contents(shared / "data" / name)
    assert shown(hub, "data.actions.shape") == str(actions)
    assert not any(name.endswith(".mp4") for name in hub.fetched)
    assert shown(hub, f"data.frames({camera!r}, 1).shape") == str(frames)


def test_lerobots_version_tag_is_read_and_not_main(tmp_path, hub):
    for revision, lengths in {"main": [3], "v2.1": [4, 5]}.items():
        hub.revisions[revision] = contents(writers.lerobot(tmp_path / revision, random_episodes(lengths)))
    assert shown(hub, "data.episode_ends.tolist()") == "[4, 9]"


@pytest.mark.parametrize(
    ("refusal", "cause"), [((403, "GatedRepo"), "is gated"), ((429, ""), "rate"), ((404, "RepoNotFound"), "private")]
)
def test_a_refusal_names_its_cause(hub, refusal, cause):
    hub.refusal = refusal
    assert cause in shown(hub, "data")
