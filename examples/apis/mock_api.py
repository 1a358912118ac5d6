#!/usr/bin/env python3
"""Made-up data in the styles of six APIs. Each list has 250 rows, and a page has 100.

POST /fail    from now on, every page but the first fails in its API's own way
GET /calls    how many requests the APIs have had
"""

import argparse
import json
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import parse_qsl, urlsplit

ROWS = 250
PAGE_SIZE = 100
CALLS_PER_SESSION = 60


@dataclass
class Request:
    origin: str
    path: str
    query: dict[str, str]
    body: str
    token: str


@dataclass
class Answer:
    body: object
    status: int = 200
    headers: dict[str, str] = field(default_factory=dict)


@dataclass
class State:
    calls: int = 0
    is_failing: bool = False
    refresh_token: str = "first-refresh-token"
    access_token: str = ""
    session_calls: int = 0
    was_limited: set[str] = field(default_factory=set)


state = State()


def page_after(last: int) -> tuple[range, bool]:
    """The ids of a page, and whether more follow."""
    end = min(last + PAGE_SIZE, ROWS)
    return range(last + 1, end + 1), end < ROWS


def is_limited(api: str, last: int) -> bool:
    """Each API that has a rate limit reaches it once, at a second page."""
    if not last or api in state.was_limited:
        return False
    state.was_limited.add(api)
    return True


def stripe(request: Request) -> Answer:
    last = int(request.query.get("starting_after", "in_0").removeprefix("in_"))
    if last and state.is_failing:
        return Answer({"error": {"message": "No such invoice"}}, 400)
    ids, has_more = page_after(last)
    lines = [
        {"description": "Seats", "amount": 900},
        {"description": "Tax", "amount": 90},
    ]
    invoices = [
        {"id": f"in_{n}", "lines": {"data": lines}, "metadata": {"order": str(n)}}
        for n in ids
    ]
    return Answer({"object": "list", "data": invoices, "has_more": has_more})


def slack(request: Request) -> Answer:
    last = int(request.query.get("cursor", "0"))
    if is_limited("slack", last):
        return Answer({"ok": False, "error": "ratelimited"}, 429, {"Retry-After": "1"})
    if last and state.is_failing:
        return Answer({"ok": False, "error": "invalid_cursor"})
    ids, has_more = page_after(last)
    return Answer(
        {
            "ok": True,
            "members": [{"id": f"U{n}", "name": f"user{n}"} for n in ids],
            "response_metadata": {"next_cursor": str(ids[-1]) if has_more else ""},
        }
    )


def github(request: Request) -> Answer:
    page = int(request.query.get("page", "1"))
    if is_limited("github", page - 1):
        reset = str(int(time.time()) + 1)
        headers = {"x-ratelimit-remaining": "0", "x-ratelimit-reset": reset}
        return Answer({"message": "API rate limit exceeded"}, 403, headers)
    if page > 1 and state.is_failing:
        return Answer({}, 202)
    ids, has_more = page_after((page - 1) * PAGE_SIZE)
    link = f'<{request.origin}{request.path}?page={page + 1}>; rel="next"'
    issues = [
        {"number": n, "title": f"Bug {n}", "labels": [{"name": "bug"}]} for n in ids
    ]
    return Answer(issues, headers={"Link": link} if has_more else {})


def salesforce_token(request: Request) -> Answer:
    if dict(parse_qsl(request.body)).get("refresh_token") != state.refresh_token:
        return Answer({"error": "invalid_grant"}, 400)
    state.refresh_token = f"refresh-token-{secrets.token_hex()}"
    state.access_token = f"access-token-{secrets.token_hex()}"
    state.session_calls = 0
    return Answer(
        {"access_token": state.access_token, "refresh_token": state.refresh_token}
    )


def salesforce(request: Request) -> Answer:
    state.session_calls += 1
    if request.token != state.access_token or state.session_calls > CALLS_PER_SESSION:
        return Answer([{"errorCode": "INVALID_SESSION_ID"}], 401)
    if request.path.endswith("/Contacts"):
        account = request.path.split("/")[-2]
        contact = {"AccountId": account, "Email": f"buyer@{account}.example"}
        return Answer({"done": True, "records": [contact]})
    last = int(request.path.partition("-")[2] or "0")
    if last and state.is_failing:
        return Answer([{"errorCode": "INVALID_QUERY_LOCATOR"}], 400)
    ids, has_more = page_after(last)
    link = {"nextRecordsUrl": f"/services/data/v60.0/query/01g-{ids[-1]}"}
    records = [{"Id": f"001{n}", "Name": f"Account {n}"} for n in ids]
    return Answer(
        {"done": not has_more, "records": records} | (link if has_more else {})
    )


def graphql(request: Request) -> Answer:
    last = int(json.loads(request.body)["variables"].get("after") or "0")
    if last and state.is_failing:
        return Answer({"data": {"products": None}, "errors": [{"message": "Timeout"}]})
    ids, has_more = page_after(last)
    edges = [{"node": {"id": n, "title": f"Product {n}"}} for n in ids]
    info = {"hasNextPage": has_more, "endCursor": str(ids[-1])}
    return Answer({"data": {"products": {"edges": edges, "pageInfo": info}}})


def odata(request: Request) -> Answer:
    last = int(request.query.get("$skiptoken", "0"))
    if last and state.is_failing:
        return Answer({"error": {"code": "syncStateNotFound"}})
    ids, has_more = page_after(last)
    link = {"@odata.nextLink": f"{request.origin}{request.path}?$skiptoken={ids[-1]}"}
    orders = [{"OrderID": n, "Freight": n / 4} for n in ids]
    return Answer({"value": orders} | (link if has_more else {}))


def fail(_: Request) -> Answer:
    state.is_failing = True
    return Answer({})


ROUTES: dict[str, Callable[[Request], Answer]] = {
    "/v1/invoices": stripe,
    "/api/users.list": slack,
    "/repos/": github,
    "/services/oauth2/token": salesforce_token,
    "/services/data/": salesforce,
    "/graphql": graphql,
    "/odata/Orders": odata,
    "/fail": fail,
    "/calls": lambda _: Answer(state.calls),
}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        url = urlsplit(self.path)
        request = Request(
            origin=f"http://{self.headers['Host']}",
            path=url.path,
            query=dict(parse_qsl(url.query)),
            body=self.rfile.read(int(self.headers.get("Content-Length", 0))).decode(),
            token=self.headers.get("Authorization", "").removeprefix("Bearer "),
        )
        state.calls += url.path not in ("/calls", "/fail")
        routes = [
            route for start, route in ROUTES.items() if url.path.startswith(start)
        ]
        answer = routes[0](request) if routes else Answer({"error": "not found"}, 404)
        self.send_response(answer.status)
        for name, value in {
            "Content-Type": "application/json",
            **answer.headers,
        }.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(json.dumps(answer.body).encode())

    do_POST = do_GET


class Server(HTTPServer):
    request_queue_size = 128


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--port", type=int, default=5557)
Server(("127.0.0.1", parser.parse_args().port), Handler).serve_forever()
