"""A server on loopback for the part of Cloud Storage's JSON API that gcsfs and tensorstore use.

The emulator on PyPI ignores preconditions, which checkpoints and the run folder's lease depend on.
"""

import base64
import contextlib
import hashlib
import itertools
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

NAME = "bucket"
_PATH = re.compile(r"(?:/upload|/download)?/storage/v1/b/(?P<bucket>[^/]+)(?P<objects>/o(?:/(?P<name>.+))?)?/?")
_PAGE = 20  # small, so that clients have to turn pages


class Bucket(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.address = f"127.0.0.1:{self.server_port}"
        self.objects, self.uploads, self.numbers, self.lock = {}, {}, itertools.count(1), threading.RLock()
        self.sent = []  # the bytes in the body of each answer

    def environment(self, empty_folder):
        """Points every client here, and leaves none a way to look for credentials elsewhere."""
        return {
            "STORAGE_EMULATOR_HOST": f"http://{self.address}",
            "TENSORSTORE_GCS_HTTP_URL": f"http://{self.address}",
            "GOOGLE_AUTH_TOKEN_FOR_TESTING": "none",
            "FSSPEC_GCS_TOKEN": "anon",
            "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",  # it asks for the bucket's layout over gRPC
            "GCSFS_NO_TELEMETRY": "1",
            "NO_GCE_CHECK": "true",
            "GOOGLE_APPLICATION_CREDENTIALS": "",
            "CLOUDSDK_CONFIG": str(empty_folder),
            **dict.fromkeys(("GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP"), self.address),
        }

    def put(self, name, content):
        with self.lock:
            self.objects[name] = (next(self.numbers), content)

    def files(self, prefix=""):
        with self.lock:
            return {name[len(prefix) :]: body for name, (_, body) in self.objects.items() if name.startswith(prefix)}

    def handle_error(self, request, client_address):
        with contextlib.suppress(ConnectionError):  # a client was killed
            raise

    def answer(self, method, url, headers, body):
        """Returns the status, the body and any headers."""
        path, query = _PATH.fullmatch(urlsplit(url).path), dict(parse_qsl(urlsplit(url).query))
        if not path or path["bucket"] != NAME:
            return _error(404, "The specified bucket does not exist.")
        if not path["objects"]:
            return 200, {"kind": "storage#bucket", "name": NAME}
        if "uploadType" in query:
            return self._upload(query, headers, body)
        if not path["name"]:
            return 200, self._list(query)
        name = unquote(path["name"])
        if name not in self.objects:
            return _error(404, "No such object.")
        if refusal := self._refusal(name, query):
            return refusal
        if method == "DELETE":
            del self.objects[name]
            return 204, b""
        return self._download(name, headers) if query.get("alt") == "media" else (200, self._resource(name))

    def _refusal(self, name, query):
        generation = str(self.objects.get(name, [0])[0])
        if query.get("ifGenerationMatch", generation) != generation:
            return _error(412, "Precondition failed.")
        return (304, b"") if query.get("ifGenerationNotMatch") == generation else None

    def _resource(self, name):
        generation, content = self.objects[name]
        return {
            "kind": "storage#object",
            "bucket": NAME,
            "name": name,
            "size": str(len(content)),
            "generation": str(generation),
            "md5Hash": base64.b64encode(hashlib.md5(content).digest()).decode(),
            **dict.fromkeys(("timeCreated", "updated"), "2026-01-01T00:00:00.000Z"),
        }

    def _list(self, query):
        prefix, delimiter, entries = query.get("prefix", ""), query.get("delimiter"), set()
        for name in self.objects:
            if name.startswith(prefix) and query.get("startOffset", "") <= name < query.get("endOffset", "\U0010ffff"):
                folder, mark, _ = name[len(prefix) :].partition(delimiter or "\0")
                entries.add((prefix + folder + mark, bool(mark)))
        left = sorted(entry for entry in entries if entry[0] > query.get("pageToken", ""))
        page = left[: min(_PAGE, int(query.get("maxResults", _PAGE)))]
        listing = {
            "kind": "storage#objects",
            "items": [self._resource(name) for name, is_folder in page if not is_folder],
            "prefixes": [name for name, is_folder in page if is_folder],
            "nextPageToken": page[-1][0] if len(left) > len(page) else None,
        }
        return {key: value for key, value in listing.items() if value}

    def _download(self, name, request):
        generation, content = self.objects[name]
        headers = {"x-goog-generation": generation, "x-goog-stored-content-length": len(content)}
        if "Range" not in request:
            return 200, content, headers
        first, last = request["Range"].removeprefix("bytes=").split("-")
        start = int(first) if first else max(0, len(content) - int(last))
        part = content[start : int(last) + 1 if first and last else None]
        if not part:
            return _error(416, "Request range not satisfiable")
        return 206, part, headers | {"Content-Range": f"bytes {start}-{start + len(part) - 1}/{len(content)}"}

    def _upload(self, query, headers, body):
        if "upload_id" in query:
            name, received = self.uploads[query["upload_id"]]
            received += body
            if headers["Content-Range"].endswith("/*"):
                return 308, b"", {"Range": f"bytes=0-{len(received) - 1}"}
            body = bytes(received)
        elif query["uploadType"] == "resumable":
            self.uploads[number := str(next(self.numbers))] = (json.loads(body)["name"], bytearray())
            url = f"http://{self.address}/upload/storage/v1/b/{NAME}/o?uploadType=resumable&upload_id={number}"
            return 200, b"", {"Location": url}
        elif query["uploadType"] == "multipart":
            parts = re.split(rb"\r?\n--" + re.escape(headers.get_boundary().encode()), b"\n" + body)[1:3]
            description, body = (re.split(rb"\r?\n\r?\n", part, maxsplit=1)[1] for part in parts)
            name = json.loads(description)["name"]
        else:
            name = query["name"]
        if refusal := self._refusal(name, query):
            return refusal
        self.put(name, body)
        return 200, self._resource(name)


def _error(status, message):
    return status, {"error": {"code": status, "message": message}}


class _Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def respond(self):
        length = int(self.headers.get("Content-Length", 0))
        if len(request := self.rfile.read(length)) < length:
            raise ConnectionError("An upload that was cut short leaves no object.")
        with self.server.lock:
            status, body, *more = self.server.answer(self.command, self.path, self.headers, request)
        kind = "application/json" if isinstance(body, dict) else "application/octet-stream"
        body = json.dumps(body).encode() if isinstance(body, dict) else body
        self.server.sent.append(len(body))
        self.send_response(status)
        for key, value in {"Content-Type": kind, "Content-Length": len(body), **dict(*more)}.items():
            self.send_header(key, str(value))
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_POST = do_PUT = do_DELETE = respond

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving():
    with Bucket() as bucket:
        threading.Thread(target=bucket.serve_forever, daemon=True).start()
        try:
            yield bucket
        finally:
            bucket.shutdown()
