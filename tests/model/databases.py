"""Three databases, each as a function from a frame and an expression to its values."""

import os
import shutil
import sqlite3
import subprocess
import tempfile
from contextlib import closing, contextmanager
from datetime import date
from pathlib import Path

import duckdb
import polars as pl
import psycopg
import pytest

POSTGRES_TYPES = {
    pl.Float64: "float8",
    pl.Float32: "real",
    pl.Int64: "bigint",
    pl.Boolean: "boolean",
    pl.Date: "date",
    pl.Datetime: "timestamp",
}


def quoted(name):
    return '"' + name.replace('"', '""') + '"'


def numbered(rows):
    return rows.with_columns(row=pl.int_range(pl.len()))


def in_duckdb(rows, expression):
    with duckdb.connect() as connection:
        connection.register("rows", numbered(rows).to_arrow())
        return connection.sql(f'SELECT {expression} FROM rows ORDER BY "row"').fetchall()


def in_sqlite(rows, expression):
    rows = numbered(rows)
    values = [[str(v) if isinstance(v, date) else v for v in row] for row in rows.iter_rows()]
    with closing(sqlite3.connect(":memory:")) as connection:
        connection.execute(f"CREATE TABLE t ({', '.join(map(quoted, rows.columns))})")
        connection.executemany(f"INSERT INTO t VALUES ({', '.join('?' * rows.width)})", values)
        return connection.execute(f'SELECT {expression} FROM t ORDER BY "row"').fetchall()


def in_postgres(connection, rows, expression):
    rows = numbered(rows)
    types = (POSTGRES_TYPES.get(dtype.base_type(), "text") for dtype in rows.dtypes)
    columns = ", ".join(f"{quoted(n)} {own}" for n, own in zip(rows.columns, types, strict=True))
    with connection.transaction(force_rollback=True), connection.cursor() as cursor:
        cursor.execute(f"CREATE TABLE t ({columns})")
        with cursor.copy("COPY t FROM STDIN") as copy:
            for row in rows.iter_rows():
                copy.write_row(row)
        return cursor.execute(f'SELECT {expression} FROM t ORDER BY "row"').fetchall()


@contextmanager
def postgres():
    """A server of the test's own, on a socket in its folder."""
    found = shutil.which("initdb") or max(
        Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=""
    )
    if not found:
        pytest.skip("needs PostgreSQL's initdb")
    # The server refuses to run as root.
    user = "nobody" if hasattr(os, "geteuid") and os.geteuid() == 0 else None
    with tempfile.TemporaryDirectory() as folder:
        if user:
            shutil.chown(folder, user)

        def run(program, *arguments):
            command = [Path(found).resolve().with_name(program), "-D", f"{folder}/data", *arguments]
            subprocess.run(command, user=user, cwd=folder, check=True, stdout=subprocess.DEVNULL)

        run(
            "initdb",
            "--username=test",
            "--encoding=UTF8",
            "--no-locale",
            "--no-sync",
            "-A",
            "trust",
        )
        run("pg_ctl", "start", "--log", f"{folder}/log", "-o", f"-k {folder} -h '' -c jit=off")
        try:
            with psycopg.connect(host=folder, user="test", dbname="postgres") as connection:
                yield connection
        finally:
            run("pg_ctl", "stop", "--mode=immediate")
