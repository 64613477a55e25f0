"""The programs in which users open what the package writes."""

import os
import shutil
import subprocess
from html.parser import HTMLParser

import pytest

LABELS = ["=1+1", "<b>&amp;</b>", r"\input{x} 5% $_#~^", "[a](b) *c* | d", "≥65"]


needs_chromium = pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")


def run(folder, *command):
    options = {"capture_output": True, "text": True, "timeout": 100, "check": True}
    return subprocess.run(list(map(str, command)), cwd=folder, **options).stdout


def chromium(file, option):
    quiet = ["--disable-gpu", "--disable-background-networking", "--disable-component-update"]
    own = [f"--user-data-dir={file.parent / 'profile'}", *["--no-sandbox"] * (os.geteuid() == 0)]
    return run(file.parent, "chromium", "--headless", *quiet, *own, option, file.as_uri())


def libreoffice(file, suffix):
    """The text of the file, converted."""
    profile, out = (
        f"-env:UserInstallation={(file.parent / 'profile').as_uri()}",
        file.parent / "shown",
    )
    run(
        file.parent, "soffice", profile, "--headless", "--convert-to", suffix, "--outdir", out, file
    )
    return (out / file.name).with_suffix(f".{suffix}").read_text(encoding="utf-8")


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.links, self.text = [], [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data
