"""The manual's examples run, and its API page is the docstrings.

python -m tests.test_docs    writes docs/api.md again
"""

import dataclasses
import doctest
import inspect
import re
import shlex

import pytest

import polars_poisson as pp
from polars_poisson.report.plots import FitPlots
from tests.helpers import ROOT, cli

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    (tmp_path / "pipelines").symlink_to(ROOT / "pipelines")
    monkeypatch.chdir(tmp_path)
    for text in blocks(page, "toml"):
        (tmp_path / "job.toml").write_text(text)
    for line in "".join(blocks(page, "console")).replace("\\\n", "").splitlines():
        done = cli(*shlex.split(line)[2:])
        assert done.returncode == 0, done.stderr
    typed = (re.sub(r"\n\n(?=\w)", "\n<BLANKLINE>\n", block) for block in blocks(page, "pycon"))
    session = doctest.DocTestParser().get_doctest("\n".join(typed), {}, page.name, None, 0)
    assert doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(session).failed == 0
    for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8")):
        assert (page.parent / target).exists()


def entry(name, thing):
    if inspect.isfunction(thing) or dataclasses.is_dataclass(thing):
        own = (
            p.replace(annotation=p.empty)
            for p in inspect.signature(thing).parameters.values()
            if p.name != "self"
        )
        name += str(inspect.Signature(list(own)))
    text = inspect.getdoc(thing).partition("\n\nExamples\n")[0]
    text = re.sub(r"(Parameters|Attributes)\n-+\n", "", text)
    text = re.sub(r"^([\w*, ]+)\n    ", r"- `\1`: ", text, flags=re.M).replace("\n    ", "\n  ")
    return f"### `{name}`\n\n{text}\n"


def api_page():
    def members(prefix, owner, names=None):
        names = names or [name for name in vars(owner) if not name.startswith("_")]
        return [entry(prefix + name, getattr(owner, name)) for name in names]

    functions = [name for name in pp.__all__ if inspect.isfunction(getattr(pp, name))]
    options = [name for name in pp.__all__ if dataclasses.is_dataclass(getattr(pp, name))]
    errors = [name for name in pp.__all__ if name.endswith(("Error", "Warning"))]
    sections = {
        "Functions": members("pp.", pp, functions),
        "Options": members("pp.", pp, options),
        "Tables": members("pp.xtab.", pp.xtab, pp.xtab.__all__),
        "Fit": members("fit.", pp.Fit) + members("fit.", pp.GroupedFit, ["group"]),
        "Tables of models": members("table.", pp.ModelTable),
        "Charts": members("fit.plot.", FitPlots) + members("pp.plot.", pp.plot, pp.plot.__all__),
        "Errors": members("pp.", pp, errors),
    }
    head = (
        "# API reference\n\nMade from the docstrings by `python -m tests.test_docs`.\n"
        "A function whose first argument is `data` is also a method of `df.poisson` or `df.xtab`.\n"
        "`pmf`, `cdf`, `sf`, `ppf` and `sample` are methods of `pl.col(...).poisson`.\n"
    )
    return "\n".join(
        [head, *(f"## {title}\n\n" + "\n".join(entries) for title, entries in sections.items())]
    )


def test_the_api_page_is_current():
    assert (ROOT / "docs/api.md").read_text(encoding="utf-8") == api_page()


if __name__ == "__main__":
    (ROOT / "docs/api.md").write_text(api_page(), encoding="utf-8")
