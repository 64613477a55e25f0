"""No row of data is lost to a header, a note or a total, and no total is counted twice."""

import pytest
import xlsxwriter

import polars_poisson as pp


@pytest.fixture
def read(tmp_path):
    def save_and_read(text, **options):
        (path := tmp_path / "data.csv").write_text(text.replace(" / ", "\n") + "\n")
        return pp.read(path, **options).collect()

    return save_and_read


@pytest.mark.parametrize(
    "text",
    [
        "id,cover,y,t / 1,Third party,120,2000.5 / 2,Fire,85,1500.2 / 3,All risks,40,700.1",
        "id,cover,y / 0,Third party,120 / 1,Fire,85 / 2,All risks,40",
        "cover,y,garaged / Third party,120,0 / Fire,85,1 / All risks,40,1",
        "cover,y / Third party,120 / Fire,85 / All risks,140",
        "eye,eyes,y / Left,1,100 / Right,1,120 / Both,2,50",
        "race,y,pop,rate / White,40,10000,4.0 / Black,30,8000,3.8 / All other,9,900,10.0",
        "cover,y,rate / Third party,40,4.0 / Fire,30,3.8 / All risks,9,10.0",
        "procedure,y / Total knee replacement,40 / Hemiarthroplasty,5 / Resurfacing,7",
        "loss,year,y / Partial,2019,30 / Total,2019,4 / Partial,2020,20 / Total,2020,5",
        "loss,y,t / Partial,30,1 / Glass,4,1 / Total,4,1",
        "smoker,y / F,2 / F,3 / T,5",
        "area,y, / A,1, / B,2,p / C,3, / D,4,p",
        "area,y,, / A,1,, / B,2,p,q / C,3,, / D,4,p,q",
        ",,y / F,a,1 / F,b,2 / M,a,3",
    ],
)
def test_every_row_is_data(read, text):
    rows = read(text)
    assert (rows.height, "y" in rows.columns) == (text.count(" / "), True)


@pytest.mark.parametrize(
    "text", ["area,2019, / A,1, / B,2,p / C,3,p", ",,y,t / sex,age,2019,2019 / F,a,1,2 / M,a,3,4"]
)
def test_an_unclear_header_names_its_option(read, text):
    with pytest.raises(pp.DataError, match="skip_rows"):
        read(text)


@pytest.mark.parametrize(
    ("text", "counts"),
    [
        (
            "k,sex,y / N,F,1 / N,M,2 / Subtotal,,3 / S,F,4 / S,M,5 / Subtotal,,9 / Total,,12",
            [1, 2, 4, 5],
        ),
        ("k,sex,y / Subtotal,,3 / N,F,1 / N,M,2 / Subtotal,,9 / S,F,4 / S,M,5", [1, 2, 4, 5]),
        ("k,sex,y / N,F,1 / N,M,2 / Total for N,,3 / S,F,4 / S,M,5 / Total for S,,9", [1, 2, 4, 5]),
        (
            "k,sex,y / N,F,1 / ,M,2 / N Total,,3 / S,F,4 / ,M,5 / S Total,,9 / Grand Total,,12",
            [1, 2, 4, 5],
        ),
        ("Notes,k,race,y / ,A,W,50 / Total,A,,50 / ,B,W,30 / Total,B,,30 / Total,,,80", [50, 30]),
        (
            "sex,age,y / F,a,10 / F,b,30 / F,TOTAL,40 / M,a,15 / M,b,35 / M,TOTAL,50"
            " / T,a,25 / T,b,65 / T,TOTAL,90",
            [10, 30, 15, 35],
        ),
        ("k,y / a,20 / b,25 / All-cause,45", [20, 25]),
        ("k,y / a,20 / b,25 / All ages (years),45", [20, 25]),
        ("k,y / a,20 / b,25 / All persons aged 16+,45", [20, 25]),
        ("code,k,y / 1,a,20 / 2,b,25 / 0,All drivers,45", [20, 25]),
        ("k,y,mean_age / a,20,70 / b,25,61 / Total,45,65", [20, 25]),
        ("k,y / a,20 / All risks,90 / b,80 / Total,190", [20, 90, 80]),
    ],
)
def test_exact_totals_are_left_out(read, text, counts):
    assert read(text)["y"].to_list() == counts


def test_merged_subtotals_are_left_out(tmp_path):
    with xlsxwriter.Workbook(path := tmp_path / "book.xlsx") as book:
        sheet = book.add_worksheet()
        sheet.write_column("A1", ["k", "N", "N", None, "S", "S"])
        sheet.write_column("B1", ["sex", "F", "M", None, "F", "M"])
        sheet.write_column("C1", ["y", 1, 2, 3, 4, 5, 9])
        for cells in ("A4:B4", "A7:B7"):
            sheet.merge_range(cells, "Subtotal")
    assert pp.read(path).collect()["y"].to_list() == [1, 2, 4, 5]


@pytest.mark.parametrize(
    ("text", "counts"),
    [
        (
            "year,sex,y / 2019,F,10 / 2019,M,15 / 2019,Total,25 / 2020,Total,30"
            " / 2021,F,10 / 2021,M,12 / 2021,Total,22",
            [10, 15, 10, 12],
        ),
        ("k,sex,y / A,F,10 / A,M,15 / A,Total,25 / B,F,0 / B,M,1 / B,Total,0", [10, 15, 0, 1]),
        ("age,y / 0-64,10 / 65+,30 / 85+,12 / All ages,40", [10, 30, 12]),
        ("k,y / All areas,60 / N,30 / Leeds,10 / York,20 / S,30 / Bath,30", [30, 10, 20, 30, 30]),
        ("k,sex,y / N,F,1 / N,M,2 / Subtotal,,5 / S,F,4 / S,M,5 / Subtotal,,10", [1, 2, 4, 5]),
        (
            "loss,y,t / Glass,1,0.5 / Fire,1,0.5 / Total loss,0,1 / Theft,0,1 / Glass,0,1",
            [1, 1, 0, 0],
        ),
        ("k,excess,y / a,250,120 / b,500,85 / All risks,750,40", [120, 85]),
    ],
)
def test_irregular_totals_name_their_option(read, text, counts):
    with pytest.raises(pp.DataError, match="--totals"):
        read(text)
    assert read(text, totals="drop")["y"].to_list() == counts


@pytest.mark.parametrize(
    "notes",
    [
        " / Source: ONS / Released May 12, 2023",
        ",, / Source: ONS,, / Released May 12, 2023,",
        " / Data extracted on 12 May, 2023",
        ",, / Notes,, / 1,Figures are provisional, / 2,Excludes non-residents,",
        " / Last updated,12/05/2023 / Special value, / :,not available",
    ],
)
def test_notes_that_hold_numbers_are_left_out(read, notes):
    rows = read(f"area,y,pop / A,1,10 / B,2,20 / {notes}").rows()
    assert rows == [("A", 1, 10), ("B", 2, 20)]


def test_data_below_a_note_is_kept(read):
    assert read("area,y / A,1 / B,2 /  / Note: revised / Isle of Wight,3")["y"].sum() == 6


@pytest.mark.parametrize("separator", ["\t", " ", ","])
def test_quotes_as_r_escapes_them(read, separator):
    text = r'"k"|"y" / "say \"x\""|1 / "a \"b\" c"|2 / "C:\dir\"|3'.replace("|", separator)
    assert read(text)["k"].to_list() == ['say "x"', 'a "b" c', "C:\\dir\\"]
