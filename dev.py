"""Set up `.venv` when needed, then do one task. It needs only Python 3.11 or later.

python dev.py example    run the valve analysis, and write its report
python dev.py test       run the tests; further arguments go to pytest
python dev.py lint       run ruff, mypy and the check that imports run one way
"""

import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
HOME = ROOT / ".venv"
SCRIPTS = HOME / ("Scripts" if os.name == "nt" else "bin")
TASKS = {
    "example": ("report", ["polars-poisson run pipelines/valve.toml --out out/valve"]),
    "test": ("test", ["pytest -q"]),
    "lint": ("lint,test", ["ruff check", "ruff format --check", "mypy", "lint-imports"]),
}


def run(program: str, *arguments: str) -> None:
    if status := subprocess.run([SCRIPTS / program, *arguments], cwd=ROOT).returncode:
        sys.exit(status)


def install(extras: str) -> None:
    stamp, project = HOME / f"installed-{extras}", (ROOT / "pyproject.toml").read_bytes()
    if not stamp.exists() or stamp.read_bytes() != project:
        print("Installing into .venv ...", flush=True)
        if not SCRIPTS.exists():
            venv.create(HOME, with_pip=True)
        run("python", "-m", "pip", "install", "--quiet", "--editable", f".[{extras}]")
        stamp.write_bytes(project)


if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1] not in TASKS:
        sys.exit(__doc__)
    extras, commands = TASKS[sys.argv[1]]
    install(extras)
    for command in commands:
        run(*command.split(), *sys.argv[2:])
