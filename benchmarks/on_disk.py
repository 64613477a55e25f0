"""Benchmarks on Parquet files, beside what Polars alone takes to get through them."""

import multiprocessing
import tempfile
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import polars as pl
import workloads
from in_memory import fit
from measure import against

import polars_poisson as pp


def _write(path, name, options):
    workloads.make(name, **options).data.write_parquet(path)


@contextmanager
def files(name, copies, scale, **options):
    """A scan of links to one file. Another process writes it, so that it costs no memory here."""
    with tempfile.TemporaryDirectory() as folder:
        first = Path(folder) / "0.parquet"
        (
            writer := multiprocessing.get_context("spawn").Process(
                target=_write, args=(first, name, options)
            )
        ).start()
        writer.join()
        for k in range(1, round(copies * scale)):
            first.with_stem(str(k)).hardlink_to(first)
        scan = pl.scan_parquet(first.with_stem("*"))
        yield (
            workloads.make(name, scale=0.001, **options),
            scan,
            scan.select(pl.len()).collect().item(),
        )


def cells(**options):
    with files("cells", 40, **options) as (work, scan, rows):
        bare = scan.group_by(work.factors).agg(pl.sum("y", "t"))
        yield against(
            f"cells, {rows:,} rows",
            partial(fit, work, scan),
            "group_by",
            bare.collect,
            whole_process=True,
        )


def mixed(copies, **options):
    with files("mixed", copies, **options) as (work, scan, rows):
        yield against(
            f"mixed, {rows:,} rows",
            partial(fit, work, scan),
            "one read",
            scan.max().collect,
            whole_process=True,
        )


def scoring(**options):
    with files("mixed", 50, **options) as (work, scan, rows), tempfile.NamedTemporaryFile() as out:
        scores = fit(work, scan.head(200_000)).predict(scan)
        calls = [partial(query.sink_parquet, out.name) for query in (scores, scan)]
        yield against(f"scoring {rows:,} rows", calls[0], "copying", calls[1], whole_process=True)


def tables(**options):
    with files("cells", 10, **options) as (_, scan, rows):
        keys = "f3", "f4"
        counts, sums = scan.group_by(keys).len(), scan.group_by(keys).agg(pl.sum("y", "t"))
        for name, call, bare in (
            ("to_cells", pp.xtab.to_cells(scan, *keys).collect, counts),
            ("table", partial(pp.xtab.table, scan, *keys), counts),
            ("rates", pp.rates(scan, "y", "t", by=keys).collect, sums),
        ):
            yield against(
                f"{name}, {rows:,} rows", call, "group_by", bare.collect, whole_process=True
            )


def csv_file(scale, **options):
    work = workloads.make("cells", scale=scale, **options)
    with tempfile.TemporaryDirectory() as folder:
        work.data.write_csv(path := Path(folder) / "rows.csv")
        yield against(
            f"cells from CSV, {work.data.height:,} rows",
            partial(fit, work, path),
            "read_csv and a fit",
            lambda: fit(work, pl.read_csv(path)),
            whole_process=True,
        )


def small_files(scale, **options):
    work, count = workloads.make("cells", scale=0.2 * scale, **options), round(5_000 * scale)
    with tempfile.TemporaryDirectory() as folder:
        for k, rows in enumerate(work.data.iter_slices(work.data.height // count)):
            (partition := Path(folder) / f"day={k // 10}").mkdir(exist_ok=True)
            rows.write_parquet(partition / f"{k}.parquet")
        yield against(
            f"reading {count:,} small files",
            lambda: pp.read(folder).collect(),
            "scan_parquet",
            lambda: pl.scan_parquet(folder).collect(),
            whole_process=True,
        )


CASES = {
    "csv": csv_file,
    "small-files": small_files,
    "scan-cells": cells,
    "scan-mixed": partial(mixed, 30),
    "scan-mixed-large": partial(mixed, 300),
    "scan-scoring": scoring,
    "scan-tables": tables,
}
