"""Prints the seconds until Pathway has totalled every bid by auction, and the sum of the totals."""

import os
import sys
import time
from typing import Any

os.environ["PATHWAY_THREADS"] = str(os.cpu_count())

import pathway as pw


def main(url: str, count: int) -> None:
    bids = pw.io.nats.read(
        url,
        "bids",
        schema=pw.schema_from_types(auction=int, price=int),
        format="json",
        jetstream_stream_name="bids",
        autocommit_duration_ms=1000,
    )
    totals = bids.groupby(pw.this.auction).reduce(
        n=pw.reducers.count(), total=pw.reducers.sum(pw.this.price)
    )
    overall = totals.reduce(
        n=pw.reducers.sum(pw.this.n), total=pw.reducers.sum(pw.this.total)
    )
    started = time.monotonic()

    def on_change(key: Any, row: dict[str, int], is_addition: bool, **_: Any) -> None:
        if is_addition and row["n"] == count:
            print(time.monotonic() - started, row["total"], flush=True)
            os._exit(0)

    pw.io.subscribe(overall, on_change)
    pw.run(monitoring_level=pw.MonitoringLevel.NONE)


main(sys.argv[1], int(sys.argv[2]))
