"""A model hub on loopback, which the real client downloads from into a real hub cache."""

import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote

import pytest
from huggingface_hub import constants


def files_of(*folders):
    """A later folder's files replace an earlier one's."""
    return {
        path.relative_to(folder).as_posix(): path.read_bytes()
        for folder in map(Path, folders)
        for path in folder.rglob("*")
        if path.is_file()
    }


class Hub(ThreadingHTTPServer):
    def __init__(self, cache):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.cache = f"http://127.0.0.1:{self.server_port}", cache
        self.requests, self.closing = [], threading.Event()
        self.mirror = False
        """If set, it cannot list, and its 404s do not say what is missing."""
        self.interfere = lambda method, path: None
        """It may return a status and headers to answer with, or "silence"."""
        self._revisions = {}

    def push(self, name, files, branch="main", commit=None):
        commit = commit or _digest(repr(sorted(files.items())).encode())
        self._revisions.setdefault(name, {}).update(dict.fromkeys((branch, commit), (commit, files)))
        return commit

    def forget(self, name, commit):
        del self._revisions[name][commit]

    def variables(self):
        """For a server in another process."""
        return {"HF_ENDPOINT": self.url, "HF_HUB_CACHE": self.cache, "HF_HUB_OFFLINE": "0", "no_proxy": "127.0.0.1"}

    def answer(self, path):
        file = re.fullmatch(r"/(?P<name>.+?)/resolve/(?P<revision>[^/]+)/(?P<file>.+)", path)
        listing = re.fullmatch(r"/api/models/(?P<name>.+?)(/(?P<kind>revision|tree)/(?P<revision>[^/]+))?", path)
        asked = file or (not self.mirror and listing)
        if not asked or asked["name"] not in self._revisions:
            return self._missing(401, {"X-Error-Code": "RepoNotFound"})
        if not (found := self._revisions[asked["name"]].get(unquote(asked["revision"] or "main"))):
            return self._missing(404, {"X-Error-Code": "RevisionNotFound"})
        commit, files = found
        if file:
            if (body := files.get(unquote(file["file"]))) is None:
                return self._missing(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
            return 200, {"X-Repo-Commit": commit, "ETag": _digest(body)}, body
        tree = [{"type": "file", "path": name, "size": len(body), "oid": _digest(body)} for name, body in files.items()]
        return 200, {}, json.dumps(tree if asked["kind"] == "tree" else {"id": asked["name"], "sha": commit}).encode()

    def _missing(self, status, headers):
        return (404, {}, b"") if self.mirror else (status, headers, b"")


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, self.path.partition("?")[0]
        hub.requests.append((self.command, path))
        instead = hub.interfere(self.command, path)
        if instead == "silence":
            hub.closing.wait()
            return
        status, headers, body = (*instead, b"") if instead else hub.answer(path)
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def running_hub(cache):
    """This process's hub client talks to it, and to nothing else."""
    with Hub(cache) as hub, pytest.MonkeyPatch.context() as patch:
        patch.setattr(constants, "ENDPOINT", hub.url)
        patch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", hub.url + "/{repo_id}/resolve/{revision}/{filename}")
        patch.setattr(constants, "HF_HUB_CACHE", str(cache))
        patch.setattr(constants, "HF_HUB_OFFLINE", False)
        patch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.closing.set()
            hub.shutdown()


def _digest(content):
    return hashlib.sha1(content).hexdigest()
