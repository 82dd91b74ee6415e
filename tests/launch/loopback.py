"""Enough of the Hub's HTTP API for the real client: jobs, one bucket and model repositories.

The bucket is a folder. File contents travel through hf_xet's own store on local disk.
"""

import base64
import hashlib
import json
import os
import re
import subprocess
import sys
import threading
import time
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

import hf_xet

TOKEN = "hf_not_a_real_token"
PRICES = {"h200": 0.083333, "h200x4": 0.333333, "l4x1": 0.02, "t4-small": 0.006667, "cpu-basic": 0.000167}  # a minute


def stamp(seconds):
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")


class Hub:
    def __init__(self, folder):
        self.folder, self.bucket = folder, folder / "bucket"
        self.requests, self.jobs, self.repos, self.commits = [], [], {}, []
        self.status, self.log = {"stage": "COMPLETED"}, ["step 1", "step 2"]  # of the next job
        self.refuse = None  # a pattern of routes that answer 403
        self.limited = []  # Each of these routes answers 429 once.
        self.card_errors = []
        self.server = ThreadingHTTPServer(("127.0.0.1", 0), type("Handler", (Handler,), {"hub": self}))
        self.url = f"http://127.0.0.1:{self.server.server_port}"
        self.xet = {"token_refresh_url": f"{self.url}/xet-read-token", "token_refresh_headers": {}}

    def __enter__(self):
        self.bucket.mkdir(parents=True)
        threading.Thread(target=self.server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.server.shutdown()
        self.server.server_close()

    def files(self, repo):
        return {path: content for name, files in self.commits if name == repo for path, content in files.items()}

    def mounts(self):
        return {volume["mountPath"]: self.bucket / volume["path"] for volume in self.jobs[-1]["volumes"]}

    def run_last_job(self, **env):
        """Run the submitted command as the service would, with the bucket's folders in the mounts' places."""
        job = self.jobs[-1]
        command = [sys.executable, *job["command"][1:]]
        for mount, folder in self.mounts().items():
            command = [word.replace(mount, str(folder)) for word in command]
        machine = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "HF_TOKEN")}
        env = machine | job["environment"] | job["secrets"] | env
        return subprocess.run(command, cwd=self.folder, env=env, capture_output=True, text=True)

    def answer(self, route, query, body):
        if route == "GET /api/whoami-v2":
            return {"name": "ada"}
        if route.endswith("-token"):
            return {"casUrl": f"local://{self.folder}/store", "accessToken": "x", "exp": int(time.time()) + 3600}
        if "/jobs/" in route:
            return self.answer_jobs(route, query, body)
        if "/buckets/" in route:
            return self.answer_bucket(route, body)
        return self.answer_models(route, body)

    def answer_jobs(self, route, query, body):
        if route == "GET /api/jobs/hardware":
            return [
                {"name": name, "prettyName": name, "cpu": "1", "ram": "1", "unitLabel": "minute"}
                | {"unitCostUSD": price, "unitCostMicroUSD": round(price * 1e6)}
                for name, price in PRICES.items()
            ]
        verb, owner, number, action = re.fullmatch(r"(\w+) /api/jobs/(\w+)(?:/(\d+))?(?:/(\w+))?", route).groups()
        if verb == "POST" and not number:
            job = json.loads(body) | {"id": str(len(self.jobs)), "status": self.status, "createdAt": stamp(time.time())}
            self.jobs.append(job | {"owner": {"id": "1", "name": owner, "type": "user"}})
            return self.jobs[-1]
        if not number:
            mine = [job for job in self.jobs if job["owner"]["name"] == owner]
            return [job for job in mine if query["label"] == [f"name={job['labels']['name']}"]]
        if action == "logs":
            return "".join(f"data: {json.dumps({'data': line, 'timestamp': stamp(0)})}\n\n" for line in self.log)
        if action == "cancel":
            self.jobs[int(number)]["status"] = {"stage": "CANCELED"}
        return self.jobs[int(number)]

    def answer_bucket(self, route, body):
        if route.endswith("/batch"):
            with hf_xet.XetSession().new_file_download_group(**self.xet) as group:
                for item in map(json.loads, body.splitlines()):
                    (file := self.bucket / item["path"]).parent.mkdir(parents=True, exist_ok=True)
                    file.touch()
                    if item["xetHash"].strip("0"):
                        group.start_download_file(hf_xet.XetFileInfo(item["xetHash"]), str(file))
            return {}
        if "/tree/" in route:
            files = [file for file in (self.bucket / route.partition("/tree/")[2]).rglob("*") if file.is_file()]
            with hf_xet.XetSession().new_upload_commit(**self.xet) as commit:
                uploads = [commit.start_upload_file(str(file)) for file in files]
            return [
                {"type": "file", "path": str(file.relative_to(self.bucket)), "size": file.stat().st_size}
                | {"xetHash": upload.result().xet_info.hash, "mtime": stamp(file.stat().st_mtime)}
                for file, upload in zip(files, uploads, strict=True)
            ]
        return {"url": f"{self.url}/buckets/ada/jobs-artifacts", "id": "ada/jobs-artifacts", "private": True} | {
            "createdAt": stamp(0),
            "size": 0,
            "totalFiles": 0,
        }

    def answer_models(self, route, body):
        if route == "POST /api/repos/create":
            request = json.loads(body)
            repo = f"{request.get('organization') or 'ada'}/{request['name']}"
            self.repos.setdefault(repo, bool(request.get("private")) or request.get("visibility") == "private")
            return {"url": f"{self.url}/{repo}"}
        if route == "POST /api/validate-yaml":
            return {"errors": [{"message": message} for message in self.card_errors]}
        repo, action = re.fullmatch(r"\w+ /api/models/([^/]+/[^/]+)(?:/([\w-]+)/(?:main|write))?", route).groups()
        if action == "paths-info":
            return [
                {"type": "file", "path": path, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
                for path, content in self.files(repo).items()
                if path in parse_qs(body.decode())["paths"]
            ]
        if action == "preupload":
            files = json.loads(body)["files"]
            return {"files": [{"path": file["path"], "uploadMode": "regular", "shouldIgnore": False} for file in files]}
        if action == "commit":
            files = [line["value"] for line in map(json.loads, body.splitlines()) if line["key"] == "file"]
            self.commits.append((repo, {file["path"]: base64.b64decode(file["content"]) for file in files}))
            return {"commitUrl": f"{self.url}/{repo}/commit/{'a' * 40}", "commitOid": "a" * 40}
        return {"id": repo, "private": self.repos[repo]}


class Handler(BaseHTTPRequestHandler):
    def handle_any(self):
        url = urlsplit(self.path)
        route, body = f"{self.command} {unquote(url.path)}", self.rfile.read(int(self.headers["Content-Length"] or 0))
        self.hub.requests.append(route)
        allowed = self.headers["Authorization"] == f"Bearer {TOKEN}" or route.endswith("-token")
        if route in self.hub.limited:
            self.hub.limited.remove(route)
            status, answer = 429, {"error": "Too many requests"}
        elif allowed and not (self.hub.refuse and re.search(self.hub.refuse, route)):
            status = 400 if route.endswith("/validate-yaml") and self.hub.card_errors else 200
            answer = self.hub.answer(route, parse_qs(url.query), body)
        else:
            status, answer = 403 if allowed else 401, {"error": "Not allowed"}
        data = (answer if isinstance(answer, str) else json.dumps(answer)).encode()
        self.send_response(status)
        self.send_header("Content-Type", "text/event-stream" if isinstance(answer, str) else "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.send_header("RateLimit", f'"api";r={0 if status == 429 else 9};t=280')
        self.send_header("X-Xet-Hash", "0" * 64)
        self.send_header("X-Xet-Refresh-Route", f"{self.hub.url}/xet-read-token")
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)

    do_GET = do_POST = do_HEAD = handle_any

    def log_message(self, *_):
        pass
