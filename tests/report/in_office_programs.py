"""Tables as LaTeX and LibreOffice show them. The suite leaves this out, as it needs them both.

pytest tests/report/in_office_programs.py
"""

import pytest

import polars_poisson as pp
from tests.report.viewers import LABELS, Page, libreoffice, run


@pytest.mark.parametrize("more", ["", " + C(g:h)"])
def test_latex(marked, tmp_path, more):
    pp.model_table(crude_1=pp.fit(marked, "I(y + 1) ~ kind" + more)).write(tmp_path / "t.tex")
    head = r"\documentclass{article}\usepackage[T1]{fontenc}\usepackage{lmodern,booktabs,longtable}"
    (tmp_path / "paper.tex").write_text(head + r"\begin{document}\input{t}\end{document}")
    run(tmp_path, "pdflatex", "-halt-on-error", "-no-shell-escape", "paper.tex")
    text = run(tmp_path, "pdftotext", "-raw", "paper.pdf", "-").replace(" ", "").replace("\n", "")
    assert all(label.replace(" ", "") in text for label in [*LABELS, "crude_1", "AIC"])


@pytest.mark.parametrize("suffix", ["docx", "xlsx", "csv"])
def test_word_and_excel(table, tmp_path, suffix):
    text = " ".join(Page(libreoffice(table.write(tmp_path / f"t.{suffix}"), "html")).text.split())
    assert all(label in text for label in [*LABELS[:4], "=2+2", "@Kind <i>", "1 (reference)"])


def test_the_rating_workbook(marked, tmp_path):
    path = pp.fit(marked, "y ~ kind + x").write_relativities(tmp_path / "tariff.xlsx")
    text = Page(libreoffice(path, "html")).text
    assert all(label in text for label in LABELS[:2])
