"""Runs gcp-storage-emulator in memory: gcs_emulator.py PORT BUCKET.

NoETL speaks GCS's XML API, of which the emulator has only a plain GET and PUT. This adds the
rest that it uses: HEAD, DELETE, listing, create-only PUT, multipart uploads and the version headers.
"""

import sys
import uuid
from datetime import datetime
from email.utils import formatdate
from http import HTTPStatus
from types import SimpleNamespace
from typing import Any
from xml.sax.saxutils import escape

from gcp_storage_emulator import server
from gcp_storage_emulator.exceptions import NotFound
from gcp_storage_emulator.handlers import objects

uploads: dict[str, dict[int, bytes]] = {}


def place(request: Any) -> tuple[str, str]:
    return request.params["bucket_name"], request.params["object_id"]


def body(request: Any) -> bytes:
    # The emulator's own reader would parse a JSON body.
    length = int(request.get_header("Content-Length", 0))
    return bytes(request._request_handler.rfile.read(length))


def describe(request: Any, response: Any, storage: Any) -> None:
    try:
        found = storage.get_file_obj(*place(request))
    except NotFound:
        response.status = HTTPStatus.NOT_FOUND
        return
    updated = datetime.fromisoformat(found["updated"])
    response["Last-Modified"] = formatdate(updated.timestamp(), usegmt=True)
    response["ETag"] = f'"{found["md5Hash"]}"'
    response["x-goog-generation"] = str(found["generation"])


def save(request: Any, response: Any, storage: Any, data: bytes) -> None:
    upload = SimpleNamespace(
        get_header=request.get_header,
        base_url=request.base_url,
        params=request.params,
        data=data,
    )
    objects.xml_upload(upload, response, storage)
    describe(request, response, storage)


def get(request: Any, response: Any, storage: Any) -> None:
    objects.download(request, response, storage)
    describe(request, response, storage)


def put(request: Any, response: Any, storage: Any) -> None:
    data = body(request)
    if "uploadId" in request.query:
        number = request.query["partNumber"][0]
        uploads[request.query["uploadId"][0]][int(number)] = data
        response["ETag"] = f'"{number}"'
        return
    if request.get_header("x-goog-if-generation-match") == "0":
        try:
            storage.get_file_obj(*place(request))
            response.status = HTTPStatus.PRECONDITION_FAILED
            return
        except NotFound:
            pass
    save(request, response, storage, data)


def post(request: Any, response: Any, storage: Any) -> None:
    body(request)
    if "uploadId" in request.query:
        parts = uploads.pop(request.query["uploadId"][0])
        save(
            request,
            response,
            storage,
            b"".join(parts[number] for number in sorted(parts)),
        )
        response.write_file(
            f"<Result><ETag>{response['ETag']}</ETag></Result>", "text/xml"
        )
    else:
        upload = uuid.uuid4().hex
        uploads[upload] = {}
        response.write_file(
            f"<Result><UploadId>{upload}</UploadId></Result>", "text/xml"
        )


def delete(request: Any, response: Any, storage: Any) -> None:
    try:
        if "uploadId" in request.query:
            uploads.pop(request.query["uploadId"][0], None)
        else:
            storage._hard_delete_file(*place(request))
    except (NotFound, KeyError):
        response.status = HTTPStatus.NOT_FOUND


def listing(request: Any, response: Any, storage: Any) -> None:
    prefix, delimiter, after = (
        request.query.get(name, [""])[0]
        for name in ("prefix", "delimiter", "start-after")
    )
    found = storage.objects.get(request.params["bucket_name"], {})
    entries, folders = [], set()
    for name in sorted(
        name for name in found if name.startswith(prefix) and name > after
    ):
        if delimiter and delimiter in name[len(prefix) :]:
            folders.add(name[: name.index(delimiter, len(prefix)) + 1])
        else:
            entries.append(
                f"<Contents><Key>{escape(name)}</Key><Size>{found[name]['size']}</Size>"
                f"<LastModified>{found[name]['updated']}</LastModified>"
                f'<ETag>"{found[name]["md5Hash"]}"</ETag></Contents>'
            )
    entries += [
        f"<CommonPrefixes><Prefix>{escape(f)}</Prefix></CommonPrefixes>"
        for f in folders
    ]
    response.write_file(
        f"<ListBucketResult>{''.join(entries)}</ListBucketResult>", "text/xml"
    )


def head(handler: Any) -> None:
    # A GET whose body the client ignores: each connection serves one request.
    try:
        server.Router(handler).handle("GET")
    except ConnectionError:
        pass


def main() -> None:
    bucket = r"^/(?P<bucket_name>[-.%\w]+)"
    on_object = {"GET": get, "PUT": put, "POST": post, "DELETE": delete}
    server.HANDLERS = (
        (bucket + r"/?$", {"GET": listing}),
        (bucket + r"/(?P<object_id>.+)$", on_object),
        *server.HANDLERS,
    )
    server.RequestHandler.do_HEAD = head
    server.server.HTTPServer.request_queue_size = 256
    server.Server("127.0.0.1", int(sys.argv[1]), True, sys.argv[2]).run()


main()
