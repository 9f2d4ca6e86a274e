"""Builds a plugin: python build.py ENTRY NAME OUTPUT"""

import ast
import hashlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
from modulefinder import ModuleFinder
from pathlib import Path

HERE = Path(__file__).resolve().parent

APP = """\
from weir.runtime import exports_of

WitWorld = exports_of({entry!r}, {name!r})
"""


def sources_of(entry: Path, folders: list[Path]) -> set[Path]:
    """The script, all that it imports from `folders`, and the files in its folder that strings in those name."""
    finder = ModuleFinder([str(folder) for folder in folders])
    finder.run_script(str(entry))
    modules = {Path(path) for module in finder.modules.values() if (path := vars(module)["__file__"])}
    named = {
        Path(os.path.normpath(module.parent / node.value))
        for module in modules
        if module.suffix == ".py"
        for node in ast.walk(ast.parse(module.read_bytes()))
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
    }
    return modules | {path for path in named if path.is_relative_to(entry.parent) and os.path.isfile(path)}


def componentize(entry: Path, name: str, sources: set[Path], packages: list[Path], output: Path) -> None:
    with tempfile.TemporaryDirectory() as own, tempfile.TemporaryDirectory() as app:
        # The script sees only the files that its stamp covers, so no edit can leave a stale module.
        for path in (path for path in sources if path.is_relative_to(entry.parent)):
            copy = own / path.relative_to(entry.parent)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, copy)
        # The first folder is mounted at /0. The script is run by path, so that its name can be anything.
        Path(app, "weir_app.py").write_text(APP.format(entry=f"/0/{entry.name}", name=name), encoding="utf-8")
        tool = Path(sys.executable).with_name("componentize-py")
        command = [str(tool), "-q", "-d", str(HERE / "../../wit"), "-w", "plugin", "componentize", "weir_app"]
        for folder in [own, HERE, *packages, app]:
            command += ["-p", str(folder)]
        result = subprocess.run([*command, "-o", output], capture_output=True, text=True, check=False)
    if result.returncode != 0:
        own_error = re.search(r"<weir>(.*?)</weir>", result.stderr, re.DOTALL)
        sys.exit(own_error[1] if own_error else result.stderr)


def main() -> None:
    entry, name, output = Path(sys.argv[1]), sys.argv[2], Path(sys.argv[3])
    environment = Path(os.environ.get("VIRTUAL_ENV", entry.parent / ".venv"))
    packages = sorted(environment.glob("lib/python*/site-packages"))
    try:
        sources = sources_of(entry, [entry.parent, *packages])
    except SyntaxError as error:
        sys.exit(f"SyntaxError: {error.msg}\n  at {error.filename}:{error.lineno}")
    # A snapshot of the interpreter differs from build to build, and weir takes other bytes for other logic.
    # So unchanged sources keep their module.
    digests = [hashlib.sha256(path.read_bytes()).hexdigest() for path in sorted(sources)]
    stamp = hashlib.sha256(repr([HERE, name, digests]).encode()).hexdigest()
    stamp_file, unfinished = output.with_suffix(".stamp"), output.with_suffix(".new")
    if not (output.exists() and stamp_file.exists() and stamp_file.read_text() == stamp):
        componentize(entry, name, sources, packages, unfinished)
        unfinished.replace(output)
        stamp_file.write_text(stamp)


if __name__ == "__main__":
    main()
