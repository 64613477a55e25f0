"""Files as people save them give the clean file's result, or a message that names the cause."""

import bz2
import gzip
import lzma
from datetime import UTC, date, datetime

import duckdb
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset
import pyreadstat
import pytest
import xlsxwriter

import polars_poisson as pp
from tests.helpers import same

CLEAN = pl.DataFrame(
    {
        "place": ["Köln", "Bonn", "Bonn"],
        "y": [1, None, 3],
        "t": [1250.5, 2.25, 3.0],
        "day": [date(2024, 1, 13), date(2024, 2, 1), None],
    }
)
TEXT = "place,y,t,day\nKöln,1,1250.5,2024-01-13\nBonn,,2.25,2024-02-01\nBonn,3,3.0,\n"


@pytest.fixture
def read(tmp_path):
    def save_and_read(text, saved_as="utf-8", /, **options):
        (path := tmp_path / "data.csv").write_bytes(text.encode(saved_as))
        return pp.read(path, **options).collect()

    return save_and_read


@pytest.mark.parametrize(
    "text",
    [
        TEXT,
        "\ufeff" + TEXT.replace("\n", "\r\n"),
        TEXT.replace("\n", "\r"),
        TEXT.replace(",", "\t"),
        TEXT.replace(",", ";").replace(".", ","),
        TEXT.replace(",", ";").replace(".", ",").replace("1250", "1.250"),
        TEXT.replace("1250.5", '"1,250.5"'),
        "Cases by place, 2024\n\n" + TEXT,
        "Cases by place,,,\n,,,\n" + TEXT,
        TEXT.replace("\n", "\n\n") + ",,,\n",
        TEXT.replace(",", " , "),
        TEXT.replace("\n", ",\n"),
        TEXT.replace(",,", ",NA,"),
        TEXT.replace("2024-01-13", "13/01/2024").replace("2024-02-01", "01/02/2024"),
        TEXT.replace("2024-01-13", "13 Jan 2024").replace("2024-02-01", "1 Feb 2024"),
        TEXT.replace("ö", "o\u0308"),
    ],
)
def test_saved_forms_give_the_clean_result(read, text):
    same(read(text), CLEAN)


@pytest.mark.parametrize(
    ("text", "option", "value", "last"),
    [
        ('k,v\na,"1,234"\nb,"2,500"\n', "decimal", ".", 2500),
        ("k;v\na;980\nb;120.500\n", "decimal", ",", 120_500),
        ("k,v\na,01/02/2024\nb,03/04/2024\n", "date_format", "%d/%m/%Y", date(2024, 4, 3)),
        ("k,v\na,north\nb,North\n", "case", "lower", "north"),
        ("V,v\n1,2\n3,4\n", "case", "keep", 4),
        ("k,v\na,1\nb,2\nc,unknown\n", "na", "unknown", None),
        ("k,v\na,1\nb,2\nc,3+\n", "text", "v", "3+"),
    ],
)
def test_what_is_ambiguous_names_its_option(read, text, option, value, last):
    with pytest.raises(pp.DataError, match=f"--{option.replace('_', '-')}"):
        read(text)
    assert read(text, **{option: value})["v"][-1] == last


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_other_encodings_must_be_named(read, encoding):
    with pytest.raises(pp.DataError, match="--encoding"):
        read(TEXT, encoding)
    same(read(TEXT, encoding, encoding=encoding), CLEAN)


def test_only_the_columns_in_use_must_be_clear(tmp_path):
    (path := tmp_path / "data.csv").write_text(
        "y,zip,note\n1,01234,1\n2,99501,2\n3,01234,see below\n"
    )
    assert pp.fit(path, "y ~ zip").tidy()["term"].to_list() == ["(Intercept)", "zip[99501]"]


@pytest.mark.parametrize(
    "text", ['"","y"\n"1",4\n"2",5\n', "g\ty\n1\ta\t4\n2\tb\t5\n", "g,,y\na,b,4\nc,d,5\n"]
)
def test_a_header_that_lacks_a_name(read, text):
    assert read(text)["y"].to_list() == [4, 5]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("g,y\na,1\nb,2\nTotal:,4\nSource: a survey,\n", "look like totals.*--totals"),
        ("g,y\n", "no rows"),
        ("y,y\n1,2\n", "more than one"),
        ("g,y\na,1\nb,c,2\nd,3\ne,4\n", "Line 3"),
    ],
)
def test_what_is_no_table(read, text, message):
    with pytest.raises(pp.DataError, match=message):
        read(text)


def test_workbooks(tmp_path):
    def write(*sheets):
        with xlsxwriter.Workbook(path := tmp_path / "book.xlsx") as book:
            for name in sheets:
                CLEAN.write_excel(book, name, position="A3")
                book.get_worksheet_by_name(name).write("A1", "Cases by place")
        return path

    same(pp.read(write("one")), CLEAN)
    with pytest.raises(pp.DataError, match="--sheet"):
        pp.read(write("one", "two"))
    same(pp.read(tmp_path / "book.xlsx", sheet="two"), CLEAN)


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("part.parquet", "write_parquet"),
        ("000000_0", "write_parquet"),
        ("part.arrow", "write_ipc"),
        ("part.csv", "write_csv"),
    ],
)
def test_hive_folders(tmp_path, name, write):
    for year in (2023, 2024):
        (folder := tmp_path / f"year={year}").mkdir()
        getattr(CLEAN, write)(folder / name)
    (tmp_path / "_SUCCESS").touch()
    assert pp.xtab.to_cells(tmp_path, "year").collect().rows() == [(2023, 3), (2024, 3)]


def table(tmp_path, text, name="data.txt", /, **options):
    (path := tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return pp.read(path, **options).collect()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("data.csv.gz", gzip.compress(TEXT.encode())),
        ("data.gz", gzip.compress(TEXT.encode())),
        ("data.csv.bz2", bz2.compress(TEXT.encode())),
        ("data.csv.xz", lzma.compress(TEXT.encode())),
        ("data.csv.zst", pa.compress(TEXT.encode(), "zstd", asbytes=True)),
        ("data.csv", ("Cases by place\n" + TEXT).replace("\n", "\r\r\n")),
        ("data.csv", TEXT.replace(",,", ",.,")),
        ("data.csv", TEXT + '\nCounts are provisional, and may change\nSource: an "office\n'),
        ("data.csv", f"```csv\n{TEXT}```\n"),
        ("data.dat", TEXT.replace(",,", ",NA,").replace(",\n", ",NA\n").replace(",", "   ")),
        (
            "data.dat",
            "Cases, by place\n\n"
            + TEXT.replace(",,", ",.,").replace(",\n", ",.\n").replace(",", " "),
        ),
    ],
    ids=lambda value: value if len(value) < 15 else "",
)
def test_text_as_it_is_published(tmp_path, name, content):
    same(table(tmp_path, content, name), CLEAN)


def test_ndjson_takes_its_types_from_all_rows(tmp_path):
    text = '{"y": 1}\n' * 500 + '{"y": 1.5, "k": "a"}\n'
    assert table(tmp_path, gzip.compress(text.encode()), "data.ndjson.gz").row(-1) == (1.5, "a")


def test_blanks_between_fields(tmp_path):
    names = table(tmp_path, '"sex" "y"\n"1" "New York" 3\n"2" "M" 4\n')
    assert names.select("sex", "y").rows() == [("New York", 3), ("M", 4)]
    assert table(tmp_path, "city name\nNew York\nLos Angeles\n").columns == ["city name"]
    with pytest.raises(pp.DataError, match="fewer values"):
        table(tmp_path, "a  b  c\n1  2  3\n4     6\n7  8  9\n1  1  1\n")


WONDER = """Notes\tSex\tYear\tDeaths\tPop
\tF\t2019\t10\t1000
\tF\t2020\t14\t1000
Total\tF\t\t24\t2000
\tM\t2019\t20\t1000
\tM\t2020\t16\t1000
Total\tM\t\t36\t2000
Total\t\t\t60\t4000
"---"
"Dataset: made up, for tests; and no more"
"""


@pytest.mark.parametrize(
    ("text", "left_out"),
    [
        (WONDER, "2 note lines, 3 total rows"),
        (
            "Sex,Age,Deaths\nF,0,10\nF,1,14\nF,All ages,24\nM,0,20\nM,1,16\nM,All ages,36\n",
            "2 total rows",
        ),
        (
            "Year,Sex,Deaths\n1,F,10\n1,M,20\n1,Both sexes,30\n2,F,14\n2,M,16\n2,Both sexes,30\n",
            "2 total rows",
        ),
        (
            "Sex,Deaths\nF,10\nF,14\nF Total,24\nM,20\nM,16\nM Total,36\nGrand Total,60\n",
            "3 total rows",
        ),
        ("Parish,Sex,Deaths\nAll Saints,F,10\nX,F,14\nY,M,20\nZ,M,16\nTotal,,60\n", "1 total row"),
    ],
)
def test_totals_and_notes_are_left_out_and_counted(tmp_path, text, left_out):
    (path := tmp_path / "data.txt").write_text(text)
    assert pp.xtab.to_cells(path, "Sex", sum="Deaths").collect().drop("n").rows() == [
        ("F", 24),
        ("M", 36),
    ]
    for data in (path, pp.read(path).filter(pl.col("Deaths") > 0)):
        assert f"Left out of the input: {left_out}\n" in repr(pp.fit(data, "Deaths ~ Sex"))


def test_rows_that_only_sound_like_totals_or_notes_are_data(tmp_path):
    text = "loss,y\nPartial,1\nTotal,2\nPartial,1\nTotal,0\nAll risks,1\nPartial,3\nNew kind,\n"
    assert table(tmp_path, text).height == 7
    for choice, height in (("keep", 3), ("drop", 2)):
        assert table(tmp_path, "k,y\na,1\nb,2\nTotal,9\n", totals=choice).height == height


@pytest.mark.parametrize(
    ("text", "options", "values"),
    [
        ('"v","y"\n"NA",3\nNA,4\n"ZA",5\n', {}, ["NA", None, "ZA"]),
        ('"v","y"\n"NA",3\n"ZA",5\n', {"text": "v"}, ["NA", "ZA"]),
        ("v,y\nNA,3\nZA,5\n", {"text": "v"}, ["NA", "ZA"]),
        ("v,y\nNA,3\nZA,5\n", {"na": "NA"}, [None, "ZA"]),
        ('"v","y"\n"NA","3"\n"2","5"\n', {}, [None, 2]),
        ('"v","y"\n"345.1",3\n"345.10",4\n', {}, ["345.1", "345.10"]),
        ("v,y\nINF,3\nICH,4\nINF,1\n", {}, ["INF", "ICH", "INF"]),
        ("v,y\n2020-01-11T00:00:00Z,3\n", {}, [datetime(2020, 1, 11, tzinfo=UTC)]),
        ("v,y\n" + "1.5,1\n" * 99 + '"1,000.5",1\n', {}, [1.5] * 99 + [1000.5]),
        ("v,y\n" + "10,1\n" * 99 + "01,1\n", {}, ["10"] * 99 + ["01"]),
        ("v,y\n1.5,1\n-99,-99\n2,2\n", {"na": "-99"}, [1.5, 2]),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_labels_stay_labels(tmp_path, text, options, values):
    assert table(tmp_path, text, **options)["v"].to_list() == values


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("v,y\nNA,3\nZA,5\n", "'NA' may be one.*--text"),
        ('"v","y"\n"345.1","3"\n"345.10","4"\n', "two codes.*--text"),
        (
            "k,g\ty\nNR,A\t131 p\nNR,B\t77\nNR,C\t19\n",
            "'131 p'. If those are numbers with a flag(?!.*--na)",
        ),
        ("v,y\n2020-04-01,3\nunknown,4\n2020-04-03,6\n", "dates, but also 'unknown'.*--na"),
        ("v,y\na,3\n#REF!,4\n", "spreadsheet error '#REF!'"),
    ],
)
def test_errors_name_the_true_cause(tmp_path, text, message):
    with pytest.raises(pp.DataError, match=message):
        table(tmp_path, text)


def test_a_column_matches_whatever_its_case(tmp_path):
    rows = pl.DataFrame({"TOTAL": [1, 2, 4], "Sex": ["F", "M", "M"]})
    rows.write_csv(tmp_path / "a.csv")
    rows.write_parquet(tmp_path / "a.parquet")
    for name in ("a.csv", "a.parquet"):
        assert pp.fit(tmp_path / name, "total ~ sex").tidy()["term"][1] == "sex[M]"


def test_merged_and_error_cells(tmp_path):
    def write(fill):
        with xlsxwriter.Workbook(path := tmp_path / "book.xlsx") as book:
            book.add_worksheet("About").write("A1", "Made up")
            sheet = book.add_worksheet()
            sheet.write_row("B2", ["k", "y"])
            sheet.merge_range("B3:B4", "a")
            sheet.write_column("B5", ["b", "Total", "Source: made up"])
            sheet.write_column("C3", [1, 0.1 + 0.2, 3, 4.3])
            fill(sheet)
        return path

    assert pp.read(write(bool)).collect().rows() == [("a", 1), ("a", pytest.approx(0.3)), ("b", 3)]
    path = write(lambda sheet: sheet.write_formula("C4", "=1/0", None, "#DIV/0!"))
    with pytest.raises(pp.DataError, match="#DIV/0! in C4"):
        pp.read(path, totals="drop")
    assert pp.read(path, na="#DIV/0!", totals="drop").collect()["y"].to_list() == [1, None, 3]
    with pytest.raises(pp.DataError, match="merged into the cell 'C4'"):
        pp.read(write(lambda sheet: sheet.merge_range("C3:C4", 2)), totals="keep")


@pytest.mark.parametrize("suffix", ["dta", "sav", "xpt"])
def test_stata_spss_and_sas(tmp_path, suffix):
    rows = pd.DataFrame({"SEX": [2, 1, 2, 9], "age": [20.0, 89, 30, None], "y": [1.0, 2, 3, 4]})
    labels = {"SEX": {1: "male", 2: "female", 9: "refused"}, "age": {89: "89 or older"}}
    path, sexes = tmp_path / f"data.{suffix}", ["female", "male", "female", None]
    if suffix == "sav":
        pyreadstat.write_sav(rows, path, variable_value_labels=labels, missing_ranges={"SEX": [9]})
    elif suffix == "dta":
        rows["SEX"], labels["SEX"] = [2, 1, 2, "a"], {1: "male", 2: "female", "a": "refused"}
        pyreadstat.write_dta(
            rows, path, variable_value_labels=labels, missing_user_values={"SEX": ["a"]}
        )
    else:
        pyreadstat.write_xport(rows, path)
        sexes = [2, 1, 2, 9]
    found = pp.read(path).collect()
    assert (found["SEX"].to_list(), found["age"].to_list()) == (sexes, [20, 89, 30, None])
    if suffix != "xpt":
        assert found["SEX"].dtype == pl.Enum(["male", "female"])
        assert pp.fit(path, "y ~ sex").tidy()["term"][1] == "sex[female]"


def test_other_libraries_keep_their_order_of_categories(tmp_path):
    order = ["low", "mid", "high"]
    rows = pd.DataFrame({"k": pd.Categorical(["high", "low", "mid"], order, True), "y": [1, 2, 3]})
    rows.to_parquet(path := tmp_path / "rows.parquet")
    arrow = pa.Table.from_pandas(rows)
    relation = duckdb.sql(
        f"SELECT k::ENUM{tuple(order)} AS k, y FROM (VALUES ('high', 1), ('low', 2), ('mid', 3)) "
        "t(k, y)"
    )
    unordered = rows.assign(k=rows["k"].cat.as_unordered())
    for data in (
        rows,
        unordered,
        arrow,
        arrow.to_reader(),
        pyarrow.dataset.dataset(path),
        path,
        relation,
    ):
        assert pp.fit(data, "y ~ k").relativities()["level"][1:].to_list() == order
    bands = rows.assign(k=pd.cut([2, 7, 12], [0, 5, 10, 15]))
    assert pp.fit(bands, "y ~ k").tidy()["term"][2] == "k[(10, 15]]"
