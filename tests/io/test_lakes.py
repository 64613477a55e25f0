"""A folder gives all its data and nothing else, here or on an executor."""

import gzip
from concurrent.futures import ThreadPoolExecutor

import polars as pl
import pytest

import polars_poisson as pp
from tests.helpers import cli, same

ROWS = pl.DataFrame({"age": [30, 40], "y": [1, 2]})


@pytest.fixture
def put(tmp_path):
    def write(name, rows=ROWS):
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(rows, str):
            path.write_text(rows)
        elif name.endswith(".gz"):
            path.write_bytes(gzip.compress(rows.write_csv().encode()))
        else:
            (rows.write_csv if name.endswith(".csv") else rows.write_parquet)(path)
        return path

    return write


@pytest.fixture(params=["here", "executor"])
def cells(request):
    with ThreadPoolExecutor(2) as pool:
        executor = pool if request.param == "executor" else None
        yield lambda data, *keys: pp.xtab.to_cells(data, *keys, executor=executor).collect().rows()


def test_a_delta_table_is_read_at_its_current_version(tmp_path, cells):
    pytest.importorskip("deltalake")
    for rows in (ROWS, ROWS + 1):
        rows.write_delta(
            tmp_path / "t", mode="overwrite", delta_write_options={"partition_by": "y"}
        )
    assert cells(tmp_path / "t", "age") == [(31, 1), (41, 1)]
    for inside in ("", "t/y=2", "t/**/*.parquet", "t*/y=2/*.parquet"):
        with pytest.raises(pp.DataError, match="Delta table"):
            pp.read(tmp_path / inside)


@pytest.mark.parametrize("marker", ["metadata/v1.metadata.json", ".hoodie/hoodie.properties"])
def test_other_table_formats_are_refused(tmp_path, put, marker):
    put("data/a.parquet"), put(marker, "{}")
    with pytest.raises(pp.DataError, match="Iceberg|Hudi"):
        pp.read(tmp_path)


@pytest.mark.parametrize("suffix", ["parquet", "csv"])
def test_keys_come_only_from_below_what_was_named(tmp_path, put, cells, suffix):
    path = put(f"age=18/k=a/0.{suffix}")
    assert pp.read(path).collect().equals(ROWS)
    for named in (
        tmp_path / "age=18",
        tmp_path / f"age=18/*/*.{suffix}",
        tmp_path / "age=18/k=*",
        tmp_path,
    ):
        assert cells(named, "k", "age") == [("a", 30, 1), ("a", 40, 1)]


@pytest.mark.parametrize("suffix", ["parquet", "csv"])
@pytest.mark.parametrize(
    ("folders", "keys"),
    [
        (["01", "1"], ["01", "1"]),
        (["1", "__HIVE_DEFAULT_PARTITION__"], [1, None]),
        (["1", "a%2Fb"], ["1", "a/b"]),
    ],
)
def test_keys_keep_their_values(tmp_path, put, cells, suffix, folders, keys):
    for folder in folders:
        put(f"k={folder}/0.{suffix}")
    assert cells(tmp_path, "k") == [(key, 2) for key in keys]


@pytest.mark.parametrize("suffix", ["parquet", "csv"])
def test_files_may_gain_columns_and_widen_types(tmp_path, put, cells, suffix):
    put(f"d=1/0.{suffix}", ROWS.cast(pl.Int32).with_columns(note=1))
    put(
        f"d=2/0.{suffix}",
        ROWS.with_columns(pl.col("age") + 0.5, new=1, note=pl.lit("text")).select(
            sorted(["age", "y", "new", "note"])
        ),
    )
    assert cells(tmp_path, "age") == [(30, 1), (30.5, 1), (40, 1), (40.5, 1)]
    assert pp.read(tmp_path, used=["y"]).collect()["new"].to_list() == [None, None, 1, 1]
    with pytest.raises(pp.DataError, match="'new' is missing in .*d=1"):
        cells(tmp_path, "new")


def test_a_conflict_is_an_error_only_where_it_is_used(tmp_path, put):
    put("a.parquet"), put("b.parquet", ROWS.cast({"age": str}))
    assert pp.read(tmp_path).select("y").collect().height == 4
    for data in (tmp_path, pp.read(tmp_path)):
        with pytest.raises(pp.DataError, match="'age' is String in .*b.parquet"):
            pp.xtab.table(data, "age")


def test_all_the_data_and_nothing_else(tmp_path, put, cells):
    (
        put("in/k=a/0.csv"),
        put("in/k=b/0.csv.gz"),
        put("elsewhere/0.csv"),
        put("in/README.txt", "Hello"),
    )
    put("in/_temporary/0.csv")
    (tmp_path / "in/k=c").symlink_to(tmp_path / "elsewhere")
    assert cells(tmp_path / "in", "k") == [("a", 2), ("b", 2), ("c", 2)]


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ("b.parquet", "different formats.*b.parquet"),
        ("a.csv.gz", "a.csv.gz.*count twice"),
        ("b.orc", "b.orc"),
    ],
)
def test_what_might_lose_or_double_rows_is_named(tmp_path, put, other, message):
    put("a.csv"), put(other, "ORC" if other.endswith("orc") else ROWS)
    with pytest.raises(pp.DataError, match=message):
        pp.read(tmp_path)


def test_a_link_to_a_sibling_is_refused(tmp_path, put):
    (tmp_path / "latest").symlink_to(put("d=1/0.parquet").parent)
    with pytest.raises(pp.DataError, match="count twice"):
        pp.read(tmp_path)


def test_only_a_licence_itself_is_passed_over(tmp_path, put):
    (
        put("licensed_drivers.csv"),
        put("licence.csv"),
        put("LICENSE", "MIT"),
        put("LICENSE.txt", "MIT"),
    )
    assert pp.read(tmp_path).collect().height == 4


@pytest.mark.parametrize("again", ["in/a.csv", "in/../in/a.csv", "in/*.csv"])
def test_a_file_that_a_list_names_twice_is_refused(tmp_path, put, again):
    put("in/a.csv")
    with pytest.raises(pp.DataError, match="count twice"):
        pp.read([tmp_path / "in", tmp_path / again])


def test_a_glob_may_start_from_a_parent_folder(tmp_path, put, cells):
    put("lake/data/k=a/0.csv"), put("lake/jobs/job.toml", "")
    (tmp_path / "link").symlink_to(tmp_path / "lake/jobs")
    for start in ("lake/jobs", "link"):
        assert cells(tmp_path / start / "../data/*/*.csv", "k") == [("a", 2)]


def test_outputs_inside_the_input_are_never_read(rows, tmp_path, put):
    put("a.parquet", rows)
    for _ in range(2):
        assert cli("fit", tmp_path, "y ~ a", "--out", tmp_path / "out", "--augment").returncode == 0
    same(pl.read_parquet(tmp_path / "out/tidy.parquet"), rows.poisson.fit("y ~ a").tidy())
    done = cli("predict", tmp_path / "out", tmp_path, "--out", tmp_path / "scores.parquet")
    assert done.returncode == 2
    assert "would become part of the input" in done.stderr
