"""The main job of each Python client. It takes a URL, and prints the name of each that passed."""

import asyncio
import sys
from decimal import Decimal
from pathlib import Path

import adbc_driver_postgresql.dbapi as adbc
import asyncpg
import duckdb
import duckdb_extension_postgres_scanner as scanner
import pandas
import polars
import psycopg2
import pyarrow
import sqlalchemy

QUERY = "SELECT id, item FROM orders ORDER BY id"
ROWS = [(1, "pen"), (2, "ink")]


def psycopg2_transaction(url: str) -> None:
    connection = psycopg2.connect(url)
    cursor = connection.cursor()
    cursor.execute(
        "CREATE TABLE orders (id serial PRIMARY KEY, item text UNIQUE, total numeric(8,2))"
    )
    cursor.executemany(
        "INSERT INTO orders (item, total) VALUES (%s, 2.5)", [("pen",), ("ink",)]
    )
    connection.commit()
    cursor.execute("DELETE FROM orders")
    connection.rollback()
    named = connection.cursor("on_server")
    named.execute(QUERY)
    assert named.fetchall() == ROWS


def sqlalchemy_reflection(url: str) -> None:
    engine = sqlalchemy.create_engine(url)
    orders = sqlalchemy.Table("orders", sqlalchemy.MetaData(), autoload_with=engine)
    assert [str(column.type) for column in orders.columns] == [
        "INTEGER",
        "TEXT",
        "NUMERIC(8, 2)",
    ]
    assert [column.name for column in orders.primary_key] == ["id"]
    [unique] = sqlalchemy.inspect(engine).get_unique_constraints("orders")
    assert unique["column_names"] == ["item"]


def pandas_round_trip(url: str) -> None:
    engine, frame = sqlalchemy.create_engine(url), pandas.DataFrame({"n": [1.5, None]})
    for _ in range(2):
        frame.to_sql("frame", engine, if_exists="replace")
    assert pandas.read_sql("SELECT n FROM frame ORDER BY index", engine).equals(frame)


def asyncpg_pool(url: str) -> None:
    async def use() -> None:
        async with asyncpg.create_pool(url, min_size=1, max_size=1) as pool:
            await pool.copy_records_to_table(
                "orders", records=[(3, "cap", Decimal("1.25"))]
            )
            found = await pool.fetchval(
                "DELETE FROM orders WHERE id = ANY($1) RETURNING total", [3]
            )
            assert found == Decimal("1.25")

    asyncio.run(use())


def adbc_ingest(url: str) -> None:
    table = pyarrow.table({"n": [1, None], "s": ["a", "é"]})
    with adbc.connect(url) as connection, connection.cursor() as cursor:
        cursor.adbc_ingest("arrow", table)
        connection.commit()
        cursor.execute("SELECT * FROM arrow ORDER BY s")
        assert cursor.fetch_arrow_table() == table


def polars_read(url: str) -> None:
    assert polars.read_database_uri(QUERY, url).rows() == ROWS


def duckdb_attach(url: str) -> None:
    [extension] = Path(scanner.__path__[0]).rglob("*.duckdb_extension")
    database = duckdb.connect(config={"autoinstall_known_extensions": False})
    database.load_extension(str(extension))
    database.execute(f"ATTACH '{url}' AS noetl (TYPE postgres); USE noetl")
    assert database.execute(QUERY).fetchall() == ROWS


if __name__ == "__main__":
    for job in (
        psycopg2_transaction,
        sqlalchemy_reflection,
        pandas_round_trip,
        asyncpg_pool,
        adbc_ingest,
        polars_read,
        duckdb_attach,
    ):
        job(sys.argv[1])
        print(job.__name__)
