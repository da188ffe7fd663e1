"""The parts of NVIDIA's toolkit that these scripts need, from PyPI, and the archives of PTX that they share."""

import lzma
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
# The compute capabilities that PTX is made for. A card takes the greatest that is not above its own.
TARGETS = [75, 80]
# An archive is its modules one after another. Each starts with this and its name, and ends with a zero byte.
MARK = "// module "


def installed(package: str, pattern: str) -> Path:
    """Finds a file of one of the packages in requirements.txt, which is installed under target/ if need be."""
    pin = next(line for line in (HERE / "requirements.txt").read_text().splitlines() if line.startswith(f"{package}=="))
    folder = HERE.parents[1] / "target" / "cuda-toolkit" / pin.replace("==", "-")
    if not folder.exists():
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", "--no-deps"]
        subprocess.run([*pip, "--root-user-action=ignore", "--target", str(folder), pin], check=True)
    return next(folder.rglob(pattern))


def archive(target: int) -> Path:
    return HERE / f"compute_{target}.xz"


def read_archive(target: int) -> dict[str, str]:
    modules = lzma.decompress(archive(target).read_bytes()).decode().split("\0")[:-1]
    return dict(module.removeprefix(MARK).split("\n", 1) for module in modules)


def write_archive(target: int, modules: dict[str, str]) -> None:
    archive(target).write_bytes(lzma.compress("".join(f"{MARK}{name}\n{ptx}\0" for name, ptx in modules.items()).encode()))
