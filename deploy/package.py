#!/usr/bin/env python3
"""Builds candor for this machine's platform as a wheel, which pipx or uvx installs, and as a plain archive.

    pip install --requirement deploy/requirements.txt
    deploy/package.py [--out dist]

On Linux, zig links it against glibc 2.28, and maturin checks that it needs nothing newer.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def build_wheel(folder: Path) -> Path:
    flags = ["--zig", "--compatibility", "manylinux_2_28"] if sys.platform == "linux" else []
    subprocess.run([sys.executable, "-m", "maturin", "build", "--release", "--locked", "--out", str(folder), *flags], cwd=ROOT, check=True)
    (wheel,) = folder.glob("*.whl")
    return wheel


def build_archive(wheel: Path, out: Path) -> str:
    """It has the wheel's own program, in a folder of the archive's name."""
    name, version, *_, platform = wheel.stem.split("-")
    folder = wheel.with_name(f"{name}-{version}-{platform}")
    folder.mkdir()
    with zipfile.ZipFile(wheel) as members:
        (program,) = (member for member in members.namelist() if ".data/scripts/" in member)
        (folder / Path(program).name).write_bytes(members.read(program))
    (folder / Path(program).name).chmod(0o755)
    for text in ("README.md", "LICENSE"):
        shutil.copy(ROOT / text, folder)
    return shutil.make_archive(str(out / folder.name), "zip" if sys.platform == "win32" else "gztar", folder.parent, folder.name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--out", type=Path, default=ROOT / "dist")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        wheel = build_wheel(Path(scratch))
        print(shutil.copy(wheel, args.out), build_archive(wheel, args.out.resolve()), sep="\n")


if __name__ == "__main__":
    main()
