"""Uses NoETL through psycopg 3 as it comes. The argument is the connection URL."""

import datetime as dt
import sys
import threading
import uuid
from decimal import Decimal

import psycopg
from psycopg.types.json import Jsonb

COLUMNS = (
    "id int PRIMARY KEY, big bigint, price numeric(10,2), ratio double precision, name text, "
    "flag boolean, day date, at timestamptz, span interval, tag uuid, raw bytea, list int[], "
    "doc jsonb"
)
ROW = (
    1,
    2**40,
    Decimal("12.50"),
    0.1,
    "it's a \\ \"name\"\t''\n",
    True,
    dt.date(2024, 2, 29),
    dt.datetime(2024, 3, 1, 12, 30, 0, 250, dt.UTC),
    dt.timedelta(days=2, seconds=5),
    uuid.UUID(int=7),
    b"\x00\xff",
    [1, None, 3],
)
DOCUMENT = {"a": [1, None]}


def every_type(connection: psycopg.Connection) -> None:
    connection.execute(f"CREATE TABLE py ({COLUMNS})")
    for key, style in [(1, "%s"), (2, "%t"), (3, "%b")]:
        marks = ", ".join([style] * (len(ROW) + 1))
        connection.execute(
            f"INSERT INTO py VALUES ({marks})", (key, *ROW[1:], Jsonb(DOCUMENT))
        )
        for binary in (False, True):
            for condition in ("id = %s", "id + 0 = %s"):
                cursor = connection.execute(
                    f"SELECT * FROM py WHERE {condition}", (key,), binary=binary
                )
                found = cursor.fetchall()
                assert found == [(key, *ROW[1:], DOCUMENT)], found
    connection.commit()


def prepared_and_pipelined(connection: psycopg.Connection) -> None:
    cursor = connection.cursor()
    rows = [(key, f"n{key}") for key in range(10, 20)]
    cursor.executemany("INSERT INTO py (id, name) VALUES (%s, %s)", rows)
    assert cursor.rowcount == len(rows)
    # psycopg prepares a statement after its fifth run.
    for key, name in rows:
        assert cursor.execute(
            "SELECT id FROM py WHERE name = %s", (name,)
        ).fetchall() == [(key,)]
    cursor.execute("SELECT count(*) FROM py WHERE id = ANY(%s)", ([10, 11, 99],))
    assert cursor.fetchall() == [(2,)]
    connection.commit()


def copy(connection: psycopg.Connection) -> None:
    rows = [(30, ROW[4]), (31, None), (32, "")]
    with connection.cursor().copy("COPY py (id, name) FROM STDIN") as incoming:
        for row in rows:
            incoming.write_row(row)
    query = "COPY (SELECT id, name FROM py WHERE id >= 30 ORDER BY id) TO STDOUT"
    with connection.cursor().copy(query) as outgoing:
        outgoing.set_types(["int4", "text"])
        assert list(outgoing.rows()) == rows
    connection.commit()


def rollback(connection: psycopg.Connection) -> None:
    connection.execute("SELECT 1")
    connection.rollback()
    connection.execute("DELETE FROM py WHERE id = 30")
    connection.rollback()
    assert connection.execute("SELECT id FROM py WHERE id = 30").fetchall() == [(30,)]


def cancel(connection: psycopg.Connection) -> None:
    ended = threading.Event()

    def keep_cancelling() -> None:
        while not ended.wait(0.1):
            connection.cancel()

    canceller = threading.Thread(target=keep_cancelling)
    canceller.start()
    series = "generate_series(1, 100000)"
    try:
        connection.execute(f"SELECT max(a + b) FROM {series} AS s(a), {series} AS t(b)")
    except psycopg.errors.QueryCanceled as error:
        assert "user request" in str(error)
    else:
        raise AssertionError("the query was not cancelled")
    finally:
        ended.set()
        canceller.join()
    connection.rollback()
    assert connection.execute("SELECT 2").fetchall() == [(2,)]


if __name__ == "__main__":
    with psycopg.connect(sys.argv[1]) as shared:
        for check in (every_type, prepared_and_pipelined, copy, rollback, cancel):
            check(shared)
            print(check.__name__)
