#!/usr/bin/env python3
"""A paginated API of made-up patient records, which can be slow and can fail.

GET /facilities/F/patients/P/TYPE?page=N   a page of two records
GET /calls                                 how many pages have been asked for
"""

import argparse
import asyncio
import contextlib
import json
import random
import re

# The fewest and the most pages of each type.
PAGES = {
    "assessments": (2, 4),
    "conditions": (1, 3),
    "medications": (2, 3),
    "vital_signs": (1, 1),
    "demographics": (1, 1),
}
RECORDS_PER_PAGE = 2
ROUTE = re.compile(r"/facilities/(\d+)/patients/(\d+)/(\w+)\?page=(\d+)")


def response(status: str, body: object, *headers: str) -> bytes:
    text = json.dumps(body)
    head = [f"HTTP/1.1 {status}", "Content-Type: application/json", *headers]
    return "\r\n".join([*head, f"Content-Length: {len(text)}", "", text]).encode()


def page_of(facility: int, patient: int, data_type: str, page: int) -> object:
    fewest, most = PAGES[data_type]
    pages = fewest + (facility + patient) % (most - fewest + 1)
    first = (page - 1) * RECORDS_PER_PAGE + 1
    ids = range(first, first + RECORDS_PER_PAGE) if page <= pages else []
    data = [
        {"record_id": n, "detail": {"code": f"{data_type}-{patient * n % 97}"}}
        for n in ids
    ]
    return {"data": data, "paging": {"page": page, "hasMore": page < pages}}


class Api:
    def __init__(self, latency_seconds: float, fault_rate: float) -> None:
        self.latency_seconds = latency_seconds
        self.fault_rate = fault_rate
        self.calls = 0

    async def answer(self, path: str) -> bytes:
        """The response, or nothing if this call is to hang."""
        if path == "/calls":
            return response("200 OK", self.calls)
        route = ROUTE.fullmatch(path)
        if not route or route[3] not in PAGES:
            return response("404 Not Found", {"error": "no such resource"})
        self.calls += 1
        await asyncio.sleep(self.latency_seconds)
        if random.random() < self.fault_rate:
            faults = [
                response("500 Internal Server Error", {"error": "try again"}),
                response(
                    "429 Too Many Requests", {"error": "slow down"}, "Retry-After: 1"
                ),
                b"",
            ]
            return random.choices(faults, weights=[7, 2, 1])[0]
        return response(
            "200 OK", page_of(int(route[1]), int(route[2]), route[3], int(route[4]))
        )

    async def talk(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        with contextlib.suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                request = await reader.readuntil(b"\r\n\r\n")
                writer.write(await self.answer(request.split(b" ")[1].decode()))
        writer.close()


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=5555)
    parser.add_argument(
        "--latency-ms", type=float, default=0, help="what each call takes"
    )
    parser.add_argument(
        "--faults", type=float, default=0, help="the share of calls that fail"
    )
    options = parser.parse_args()
    api = Api(options.latency_ms / 1000, options.faults)
    server = await asyncio.start_server(
        api.talk, "127.0.0.1", options.port, backlog=1024
    )
    await server.serve_forever()


if __name__ == "__main__":
    with contextlib.suppress(KeyboardInterrupt):
        asyncio.run(main())
