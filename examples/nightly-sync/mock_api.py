#!/usr/bin/env python3
"""Serves a JSON file of tickets, two a page, as GET /tickets?updated_since=TIME&after=ID."""

import argparse
import json
from datetime import datetime
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

PAGE_SIZE = 2

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--port", type=int, default=5556)
parser.add_argument(
    "--file", type=Path, default=Path(__file__).with_name("tickets.json")
)
options = parser.parse_args()


class Tickets(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        query = dict(parse_qsl(urlsplit(self.path).query))
        since = datetime.fromisoformat(
            query.get("updated_since", "1970-01-01T00:00:00+00:00")
        )
        found = [
            ticket
            for ticket in sorted(
                json.loads(options.file.read_text()), key=lambda t: t["id"]
            )
            if ticket["id"] > int(query.get("after", 0))
            and datetime.fromisoformat(ticket["updated_at"]) >= since
        ]
        page = found[:PAGE_SIZE]
        after = page[-1]["id"] if len(found) > PAGE_SIZE else None
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps({"tickets": page, "next": after}).encode())


HTTPServer(("127.0.0.1", options.port), Tickets).serve_forever()
