"""Builds a plugin: python build.py ENTRY NAME OUTPUT"""

import hashlib
import os
import re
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


def stamp_of(entry: Path, name: str, folders: list[Path]) -> str:
    """A hash of the script and of all that it imports from `folders`."""
    finder = ModuleFinder([str(folder) for folder in folders])
    finder.run_script(str(entry))
    digest = hashlib.sha256(f"{HERE} {name}".encode())
    for path in sorted(filter(None, (vars(module)["__file__"] for module in finder.modules.values()))):
        digest.update(hashlib.sha256(Path(path).read_bytes()).digest())
    return digest.hexdigest()


def componentize(entry: Path, name: str, folders: list[Path], output: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        # The first folder is mounted at /0. The script is run by path, so that its name can be anything.
        Path(scratch, "weir_app.py").write_text(APP.format(entry=f"/0/{entry.name}", name=name))
        tool = Path(sys.executable).with_name("componentize-py")
        command: list[str | Path] = [tool, "-q", "-d", HERE / "../../wit", "-w", "plugin", "componentize", "weir_app"]
        for folder in [*folders, HERE, Path(scratch)]:
            command += ["-p", folder]
        result = subprocess.run([*command, "-o", output], capture_output=True, text=True, check=False)
    if result.returncode != 0:
        own_error = re.search(r"<weir>(.*?)</weir>", result.stderr, re.DOTALL)
        sys.exit(own_error[1] if own_error else result.stderr)


def main() -> None:
    entry, name, output = Path(sys.argv[1]), sys.argv[2], Path(sys.argv[3])
    environment = Path(os.environ.get("VIRTUAL_ENV", entry.parent / ".venv"))
    folders = [entry.parent, *environment.glob("lib/python*/site-packages")]
    try:
        stamp = stamp_of(entry, name, folders)
    except SyntaxError as error:
        sys.exit(f"SyntaxError: {error.msg}\n  at {error.filename}:{error.lineno}")
    # A snapshot of the interpreter differs from build to build, and weir takes other bytes for other logic.
    # So unchanged sources keep their module.
    stamp_file, unfinished = output.with_suffix(".stamp"), output.with_suffix(".new")
    if not (output.exists() and stamp_file.exists() and stamp_file.read_text() == stamp):
        componentize(entry, name, folders, unfinished)
        unfinished.replace(output)
        stamp_file.write_text(stamp)


if __name__ == "__main__":
    main()
