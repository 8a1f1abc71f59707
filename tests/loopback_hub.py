"""An in-memory Hugging Face Hub on 127.0.0.1, so that tests run the real client libraries without a network."""

import base64
import hashlib
import json
import re
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path, PurePosixPath
from types import SimpleNamespace
from urllib.parse import parse_qs, unquote, urlsplit

import pytest

API = re.compile(r"/api/(?:models|(datasets))/([^/]+/[^/]+)(?:/([^/]+)(?:/([^/]+)(?:/(.*))?)?)?")
FILES = re.compile(r"/(?:(datasets)/)?([^/]+/[^/]+?)(?:\.git)?/(resolve|info)/([^/]+)/(.+)")
LFS_SUFFIXES = (".safetensors", ".bin", ".parquet", ".onnx")


class Refusal(Exception):
    def __init__(self, status, message, code="", headers=None, **body):
        headers = {"X-Error-Message": message, "X-Error-Code": code, **(headers or {})}
        self.reply = status, {"error": message, **body}, headers


@dataclass
class Fault:
    request: str  # A pattern for "METHOD /path".
    # A status; or "drop", to hang up in the middle of the request; or "mute", to act on it and then hang up.
    answer: int | str
    times: float = float("inf")


def oid(path, data):
    """The id that the client compares to leave unchanged files out of a commit."""
    if path.endswith(LFS_SUFFIXES):
        return hashlib.sha256(data).hexdigest()
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


class Repo:
    def __init__(self, repo_id, repo_type="model", private=False):
        self.id, self.repo_type, self.private = repo_id, repo_type, private
        self.commits = []
        # A new repo has a revision to read and branch from. It is not in `commits`, which counts only pushes.
        root = hashlib.sha1(repo_id.encode()).hexdigest()
        self.branches, self.snapshots = {"main": root}, {root: {}}

    def find(self, revision):
        sha = self.branches.get(revision, revision)
        if sha not in self.snapshots:
            raise Refusal(404, "Invalid rev id", "RevisionNotFound")
        return sha, self.snapshots[sha]

    def commit(self, files, branch="main"):
        sha = hashlib.sha1(f"{self.id} {len(self.snapshots)}".encode()).hexdigest()
        self.branches[branch], self.snapshots[sha] = sha, files
        self.commits.append(files)
        return sha


class Handler(BaseHTTPRequestHandler):
    def answer(self):
        hub = self.server.hub
        fault, length = hub.fault_for(self.command, self.path), int(self.headers.get("Content-Length", 0))
        body = self.rfile.read(length // 2 if fault == "drop" else length)
        if fault == "drop":
            return
        try:
            if isinstance(fault, int):
                raise Refusal(fault, "A fault that the test asked for")
            with hub.lock:
                status, content, headers = hub.route(self.command, self.path, self.headers, body)
        except Refusal as refusal:
            status, content, headers = refusal.reply
        if fault == "mute":
            return
        if not isinstance(content, bytes):
            content, headers = json.dumps(content).encode(), {"Content-Type": "application/json", **headers}
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(content)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    do_GET = do_HEAD = do_POST = do_PUT = do_CONNECT = answer

    def log_message(self, *args):
        pass


class LoopbackHub:
    user, token, read_token = "someone", "hf_loopback_write", "hf_loopback_read"

    def __init__(self):
        self.repos, self.blobs, self.requests = {}, {}, []
        self.faults = []
        self.lock = threading.Lock()

    def __enter__(self):
        self.server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.server.hub = self
        self.url = f"http://127.0.0.1:{self.server.server_port}"
        # datasets has no switch for its call to datasets-server.<endpoint>. As the proxy, this server refuses it.
        proxy = {"http_proxy": self.url, "https_proxy": self.url, "no_proxy": "127.0.0.1,localhost"}
        self.environment = proxy | {name.upper(): value for name, value in proxy.items()}
        self.environment |= {"HF_ENDPOINT": self.url, "HF_HUB_DISABLE_XET": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
        self.environment |= {"HF_UPDATE_DOWNLOAD_COUNTS": "0"}
        self.environment |= dict.fromkeys(["HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE", "TRANSFORMERS_OFFLINE"], "0")
        threading.Thread(target=self.server.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.server.shutdown()
        self.server.server_close()

    @contextmanager
    def in_this_process(self, home):
        """Points libraries that have already read their environment here, with empty caches and no pause in a retry."""
        import datasets
        import huggingface_hub
        import transformers

        client = {"ENDPOINT": self.url, "HF_HUB_OFFLINE": False, "HF_HUB_DISABLE_TELEMETRY": True}
        client |= {"HUGGINGFACE_CO_URL_TEMPLATE": self.url + "/{repo_id}/resolve/{revision}/{filename}"}
        client |= {"HF_HUB_CACHE": str(home / "hub"), "HF_TOKEN_PATH": str(home / "token")}
        data = {"HF_ENDPOINT": self.url, "HF_HUB_OFFLINE": False, "HF_UPDATE_DOWNLOAD_COUNTS": False}
        data |= {"HUB_DATASETS_URL": self.url + "/datasets/{repo_id}/resolve/{revision}/{path}"}
        data |= {"HF_DATASETS_CACHE": home / "datasets", "DOWNLOADED_DATASETS_PATH": home / "downloads"}
        with pytest.MonkeyPatch.context() as patch:
            for name, value in (self.environment | {"HF_TOKEN": ""}).items():
                patch.setenv(name, value)
            for module, values in ((huggingface_hub.constants, client), (datasets.config, data)):
                for name, value in values.items():
                    patch.setattr(module, name, value)
            patch.setattr(huggingface_hub.hf_api.api, "endpoint", self.url)
            patch.setattr(transformers.utils.hub, "_hf_api", None)
            impatient = SimpleNamespace(**vars(time) | {"sleep": lambda seconds: None})
            for module in ("huggingface_hub.utils._http", "huggingface_hub.file_download", "maxpoolbert.training.hub"):
                patch.setattr(f"{module}.time", impatient)
            huggingface_hub.close_session()  # A session reads the proxy when it opens.
            try:
                yield self
            finally:
                huggingface_hub.close_session()

    def fault_for(self, method, target):
        with self.lock:
            self.requests.append((method, target))
            for fault in self.faults:
                if fault.times and re.search(fault.request, f"{method} {target}"):
                    fault.times -= 1
                    return fault.answer
        return None

    def add_repo(self, repo_id, folder, repo_type="model", private=False):
        repo = self.repos[repo_id] = Repo(repo_id, repo_type, private)
        repo.commit({p.relative_to(folder).as_posix(): p.read_bytes() for p in Path(folder).rglob("*") if p.is_file()})
        return repo

    def authorize(self, token, write_to=None):
        if token is None:
            raise Refusal(401, "Invalid username or password.")
        if token not in (self.token, self.read_token):
            raise Refusal(401, "Invalid credentials in Authorization header")
        if write_to and (token != self.token or not write_to.startswith(f"{self.user}/")):
            raise Refusal(403, "You don't have the rights to write to this namespace")

    def route(self, method, target, headers, body):
        if not target.startswith("/"):
            raise Refusal(404, "This server forwards nothing")
        url = urlsplit(target)
        token = headers.get("Authorization", "").removeprefix("Bearer ") or None
        if url.path.startswith("/lfs/") and method == "PUT":
            self.blobs[hashlib.sha256(body).hexdigest()] = body
            return 200, b"", {}
        if url.path == "/api/validate-yaml":
            return 200, {"errors": [], "warnings": []}, {}
        if url.path == "/api/whoami-v2":
            self.authorize(token)
            auth = {"type": "access_token", "accessToken": {"role": "write" if token == self.token else "read"}}
            return 200, {"type": "user", "name": self.user, "orgs": [], "auth": auth}, {}
        if url.path == "/api/repos/create":
            return 200, self.create_repo(token, json.loads(body)), {}
        if not (found := API.fullmatch(url.path) or FILES.fullmatch(url.path)):
            raise Refusal(404, "No such endpoint")
        dataset, repo_id, action, revision, path = (unquote(part or "") for part in found.groups())
        repo = self.repos.get(repo_id)
        exists = repo is not None and repo.repo_type == ("dataset" if dataset else "model")
        writes = action in ("branch", "preupload", "info", "commit") or (action, revision) == ("auth-check", "write")
        # Like the Hub, tell strangers nothing about which private repos exist.
        if not token and (writes or not exists or repo.private):
            # The client infers RepoNotFound from a 401 only over https, so say it outright.
            raise Refusal(401, "Invalid username or password.", "RepoNotFound")
        if token:
            self.authorize(token, repo_id if writes and exists else None)
        if not exists:
            raise Refusal(404, "Repository not found", "RepoNotFound")
        if action == "resolve":
            return self.resolve(repo, revision or "main", path, headers.get("Range", ""))
        return 200, self.repo_api(repo, action, revision or "main", path, parse_qs(url.query), body), {}

    def create_repo(self, token, request):
        repo_id, repo_type = f"{request['organization'] or self.user}/{request['name']}", request.get("type", "model")
        self.authorize(token, repo_id)
        url = f"{self.url}/{'datasets/' if repo_type == 'dataset' else ''}{repo_id}"
        if repo_id in self.repos:
            raise Refusal(409, "You already created this repo", url=url)
        self.repos[repo_id] = Repo(repo_id, repo_type, request.get("visibility") == "private")
        return {"url": url}

    def resolve(self, repo, revision, path, byte_range):
        sha, files = repo.find(revision)
        if path not in files:
            raise Refusal(404, "Entry not found", "EntryNotFound", {"X-Repo-Commit": sha})
        data, headers = files[path], {"X-Repo-Commit": sha, "ETag": f'"{oid(path, files[path])}"'}
        if span := re.fullmatch(r"bytes=(\d+)-(\d*)", byte_range):
            first, last = int(span[1]), min(int(span[2] or len(data)), len(data) - 1)
            return 206, data[first : last + 1], headers | {"Content-Range": f"bytes {first}-{last}/{len(data)}"}
        return 200, data, headers

    def repo_api(self, repo, action, revision, path, query, body):
        match action:
            case "auth-check":
                return {}
            case "refs":
                branches = [{"name": b, "ref": f"refs/heads/{b}", "targetCommit": s} for b, s in repo.branches.items()]
                return {"branches": branches, "converts": [], "tags": []}
            case "branch":
                if revision in repo.branches:
                    raise Refusal(409, "Reference already exists")
                repo.branches[revision], _ = repo.find(json.loads(body).get("startingPoint", "main"))
                return {}
            case "info":  # The LFS batch endpoint: <repo>.git/info/lfs/objects/batch.
                upload = {"actions": {"upload": {"href": f"{self.url}/lfs/upload"}}}
                return {"transfer": "basic", "objects": [item | upload for item in json.loads(body)["objects"]]}
        sha, files = repo.find(revision)
        folders = {str(parent) for name in files for parent in PurePosixPath(name).parents} - {"."}
        entries = [{"type": "directory", "path": name, "oid": sha} for name in sorted(folders)]
        entries += [{"type": "file", "path": p, "size": len(d), "oid": oid(p, d)} for p, d in sorted(files.items())]
        match action:
            case "" | "revision":
                return {
                    "id": repo.id,
                    "sha": sha,
                    "private": repo.private,
                    "siblings": [{"rfilename": p} for p in files],
                }
            case "paths-info":
                return [entry for entry in entries if entry["path"] in parse_qs(body.decode()).get("paths", [])]
            case "tree":
                if path and path not in folders:
                    raise Refusal(404, "Entry not found", "EntryNotFound")
                prefix, deep = path and f"{path}/", query.get("recursive", [""])[0].lower() in ("true", "1")
                below = [entry for entry in entries if entry["path"].startswith(prefix)]
                return [entry for entry in below if deep or "/" not in entry["path"].removeprefix(prefix)]
            case "preupload":
                paths = [file["path"] for file in json.loads(body)["files"]]
                modes = {p: "lfs" if p.endswith(LFS_SUFFIXES) else "regular" for p in paths}
                known = {p: {"oid": oid(p, data)} for p, data in files.items()}
                answers = [{"path": p, "uploadMode": modes[p], "shouldIgnore": False} | known.get(p, {}) for p in paths]
                return {"files": answers}
            case "commit":
                sha = repo.commit(self.apply(dict(files), body), revision)
                return {"commitOid": sha, "commitUrl": f"{self.url}/{repo.id}/commit/{sha}"}
        raise Refusal(404, "No such endpoint")

    def apply(self, files, body):
        for line in body.splitlines():
            match json.loads(line):
                case {"key": "file", "value": {"path": path, "content": content}}:
                    files[path] = base64.b64decode(content)
                case {"key": "lfsFile", "value": {"path": path, "oid": blob}}:
                    files[path] = self.blobs[blob]
                case {"key": "deletedFile", "value": {"path": path}}:
                    if files.pop(path, None) is None:
                        raise Refusal(404, "A file with this name doesn't exist", "EntryNotFound")
                case {"key": "deletedFolder", "value": {"path": path}}:
                    files = {p: data for p, data in files.items() if not PurePosixPath(p).is_relative_to(path)}
        return files
