"""A table of text in each format that a paper needs. Its text is never read as markup."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import docx
import polars as pl
from docx.enum.text import WD_ALIGN_PARAGRAPH
from docx.shared import Pt
from great_tables import GT, loc, style

from polars_poisson.core.errors import printable
from polars_poisson.io.spreadsheets import inert, workbook, write_sheet
from polars_poisson.report.side_by_side import FOOTER, KEYS

# Longer tables are set so that LaTeX can break them across pages.
_ROWS_OF_A_PAGE = 40
# Signs in labels of bands that pdflatex does not know as text.
_TEX_SIGNS = str.maketrans(
    {"≥": r"$\geq$", "≤": r"$\leq$", "−": "$-$", "×": r"$\times$", "|": r"\textbar{}"}
)


@dataclass(frozen=True)
class Document:
    """`frame` is that of `side_by_side`, and `note` says what its numbers are."""

    frame: pl.DataFrame
    note: str

    @property
    def header(self) -> list[str]:
        return [*[""] * len(KEYS), *map(printable, self.frame.columns[len(KEYS) :])]

    @property
    def rows(self) -> list[list[str]]:
        """A term is named only in its first row."""
        rows = [list(map(printable, row)) for row in self.frame.iter_rows()]
        above = [None, *(row[0] for row in rows)]
        return [
            [row[0] * (row[0] != last or not row[1]), *row[1:]]
            for row, last in zip(rows, above, strict=False)
        ]

    def table(self) -> GT:
        names = [f"c{k}" for k in range(self.frame.width)]
        return (
            GT(pl.DataFrame(self.rows, names, orient="row"))
            .cols_label(dict(zip(names, self.header, strict=True)))
            .cols_align("center", names[len(KEYS) :])
            .cols_align("left", names[: len(KEYS)])
            .tab_source_note(self.note)
        )

    def styled(self) -> GT:
        footer = loc.body(rows=[self.frame.height - len(FOOTER)])
        ruled = self.table().tab_style(style.borders("top", weight="2px", color="#666666"), footer)
        ratios = loc.body(rows=list(range(self.frame.height - len(FOOTER))))
        ruled = ruled.tab_style(style.text(whitespace="nowrap"), ratios)
        return ruled.tab_options(table_font_size="14px", data_row_padding="3px")

    def write_html(self, path: Path) -> None:
        path.write_text(self.styled().as_raw_html(make_page=True), encoding="utf-8")

    def write_tex(self, path: Path) -> None:
        is_long = self.frame.height > _ROWS_OF_A_PAGE
        table = self.table().tab_options(table_font_size="12px").as_latex(use_longtable=is_long)
        # Columns of a set width, so that a long cell wraps and the table stays on the page.
        models = self.frame.width - len(KEYS)
        share = min(0.3, 0.65 / models)
        widths = [(1 - share * models) * 0.6, (1 - share * models) * 0.4, *[share] * models]
        columns = "".join(rf"p{{\dimexpr {own:.3f}\linewidth - 2\tabcolsep}}" for own in widths)
        table = table.replace("l" * len(KEYS) + "c" * models + "}", columns + "}", 1)
        needs = "% Needs \\usepackage{booktabs" + ", longtable" * is_long + "}.\n"
        path.write_text(needs + table.translate(_TEX_SIGNS), encoding="utf-8")

    def write_md(self, path: Path) -> None:
        def line(cells: list[str]) -> str:
            return (
                "| "
                + " | ".join(re.sub(r"([\\`*_\[\]<>|&~$@^])", r"\\\1", own) for own in cells)
                + " |"
            )

        rule = "|" + ":--|" * len(KEYS) + ":-:|" * (self.frame.width - len(KEYS))
        lines = [line(self.header), rule, *map(line, self.rows), "", self.note, ""]
        path.write_text("\n".join(lines), encoding="utf-8")

    def write_docx(self, path: Path) -> None:
        document = docx.Document()
        table = document.add_table(0, self.frame.width, style="Light Shading")
        for number, texts in enumerate([self.header, *self.rows]):
            for k, (cell, text) in enumerate(zip(table.add_row().cells, texts, strict=True)):
                run = cell.paragraphs[0].add_run(text)
                run.font.size, run.bold = Pt(9), not number
                if k >= len(KEYS):
                    cell.paragraphs[0].alignment = WD_ALIGN_PARAGRAPH.CENTER
        document.add_paragraph().add_run(self.note).font.size = Pt(9)
        document.core_properties.author = document.core_properties.comments = ""
        document.save(str(path))

    def write_xlsx(self, path: Path) -> None:
        with workbook(path) as book:
            sheet = write_sheet(book, "Models", self.frame)
            sheet.write_string(self.frame.height + 2, 0, self.note)

    def write_csv(self, path: Path) -> None:
        inert(self.frame.lazy()).sink_csv(path)


WRITERS: dict[str, Callable[[Document, Path], None]] = {
    ".html": Document.write_html,
    ".tex": Document.write_tex,
    ".md": Document.write_md,
    ".docx": Document.write_docx,
    ".xlsx": Document.write_xlsx,
    ".csv": Document.write_csv,
}
