#!/usr/bin/env python3
"""Installs the wheel and unpacks the archive that deploy/package.py left in a folder, outside the checkout, and chats.

    install.py FOLDER
"""

import shutil
import subprocess
import sys
import tempfile
import venv
from pathlib import Path


def main() -> None:
    packages, serve = Path(sys.argv[1]).resolve(), [sys.executable, str(Path(__file__).with_name("serve.py"))]
    (wheel,), (archive,) = packages.glob("*.whl"), [*packages.glob("*.tar.gz"), *packages.glob("*.zip")]
    with tempfile.TemporaryDirectory() as scratch:
        venv.create(Path(scratch, "venv"), with_pip=True)
        programs = Path(scratch, "venv", "Scripts" if sys.platform == "win32" else "bin")
        subprocess.run([str(programs / "python"), "-m", "pip", "install", "--quiet", "--no-index", str(wheel)], check=True)
        subprocess.run([*serve, "--hub", "--", str(programs / "candor")], check=True)
        shutil.unpack_archive(archive, scratch)
        (program,) = Path(scratch).glob("candor-*/candor*")
        subprocess.run([*serve, "--", str(program)], check=True)


if __name__ == "__main__":
    main()
