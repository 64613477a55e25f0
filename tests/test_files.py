"""Files as people save them give the clean file's result, or a message that names the cause."""

from datetime import date

import polars as pl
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
        ("g,y\na,1\nb,2\nTotal:,3\nSource: a survey,\n", "totals"),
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
