"""Tables of models, and the rating workbook, in the programs that open them."""

import docx
import polars as pl
import pytest
from markdown_it import MarkdownIt

import polars_poisson as pp
from tests.report.viewers import LABELS, Page, chromium, needs_chromium


def test_the_frame_holds_ratios_references_and_the_fit(rows):
    crude = pp.fit(rows, "y ~ a", exposure="t")
    adjusted = pp.fit(rows, "y ~ a + ns(x, 2) | h", exposure="t", cluster="g", reference={"a": "q"})
    labels = {"a": "Arm", "a[r]": "Rest", "x": "Dose"}
    frame = pp.model_table(crude=crude, adjusted=adjusted, labels=labels, digits=3).frame

    def ratio(fit, term):
        row = fit.tidy(exponentiate=True).filter(term=term).row(0, named=True)
        return "{estimate:.3f} ({conf_low:.3f}–{conf_high:.3f})".format(**row)

    assert frame.rows() == [
        ("Arm", "p", "1 (reference)", ratio(adjusted, "a[p]")),
        ("Arm", "q", ratio(crude, "a[q]"), "1 (reference)"),
        ("Arm", "Rest", ratio(crude, "a[r]"), ratio(adjusted, "a[r]")),
        ("Dose", "", "", "curve, 2 df"),
        ("h", "", "", "absorbed, 7 levels"),
        ("Rows", "", "600", "600"),
        ("Events", "", *[f"{rows['y'].sum():,}"] * 2),
        ("Family", "", "Poisson", "Poisson"),
        ("Errors", "", "model-based", "errors clustered on g (12 clusters), with t on 11 df"),
        ("AIC", "", *(f"{fit.glance()['aic'][0]:,.1f}" for fit in (crude, adjusted))),
    ]


@pytest.mark.parametrize(
    ("formula", "options", "says"),
    [
        ("holes ~ a", {"family": "hurdle"}, "Odds of a zero: a"),
        ("wide ~ s(x) + (1 | g)", {}, "random, 12 levels"),
        ("y ~ a * x", {"penalty": pp.Penalty(0.01)}, "a × x"),
        ("y ~ a", {"by": "b"}, "m: v"),
        ("y ~ a", {"survey": pp.Survey("w", psu="g")}, "(weighted)"),
    ],
)
def test_every_kind_of_fit_and_its_saved_form(rows, tmp_path, formula, options, says):
    fit = pp.fit(rows, formula, **options)
    shown = repr(pp.model_table(m=fit))
    assert says in shown
    assert repr(pp.model_table(m=pp.load(fit.save(tmp_path / "model.json")))) == shown


def test_mistakes_are_named(rows, table):
    with pytest.raises(pp.UsageError, match="No model has a term or level 'ax'"):
        pp.model_table(m=pp.fit(rows, "y ~ a"), labels={"ax": "Arm"})
    with pytest.raises(pp.UsageError, match=".docx"):
        table.write("table.pdf")


@needs_chromium
def test_html(table, tmp_path):
    for html in (chromium(table.write(tmp_path / "t.html"), "--dump-dom"), table._repr_html_()):
        page = Page(html)
        assert all(label in page.text for label in [*LABELS, "@Kind <i>"])
        assert not {"b", "i", "script"} & set(page.tags)


def test_word_excel_and_csv(table, tmp_path):
    words = docx.Document(str(table.write(tmp_path / "t.docx"))).tables[0]
    assert [row.cells[1].text for row in words.rows][1:] == table.frame["level"].to_list()
    sheet = pl.read_excel(table.write(tmp_path / "t.xlsx"), drop_empty_rows=False).fill_null("")
    assert sheet.head(table.frame.height).equals(table.frame)
    text = pl.read_csv(table.write(tmp_path / "t.csv"))
    assert (text.columns[-1], text[0, 0]) == ("'=2+2", "'@Kind <i>")
    assert r"\textbackslash{}input\{x\}" in table.write(tmp_path / "t.tex").read_text("utf-8")


def test_markdown(table, tmp_path):
    text = table.write(tmp_path / "t.md").read_text(encoding="utf-8")
    page = Page(MarkdownIt().enable("table").render(text))
    assert all(label in page.text for label in LABELS)
    assert set(page.tags) == {"table", "thead", "tbody", "tr", "th", "td", "p"}


def test_the_rating_workbook(marked, tmp_path):
    rows = marked.rename({"a": "A/b", "b": "a:B"})
    fit = pp.fit(rows, "y ~ kind + `A/b` + `a:B` + x", exposure="t")
    path = fit.write_relativities(tmp_path / "tariff.xlsx", per=100)
    sheets, wanted = pl.read_excel(path, sheet_id=0), fit.relativities(per=100)
    assert len(sheets) == 5
    assert sheets["Relativities"]["level"].equals(wanted["level"])
    assert sheets["Relativities"]["relativity"].to_list() == pytest.approx(
        list(wanted["relativity"])
    )
