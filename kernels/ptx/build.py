#!/usr/bin/env python3
"""Compiles the CUDA kernels to the PTX that the binary carries. It needs no GPU."""

import argparse
import ctypes
import re
import struct
import sys
from concurrent.futures import ProcessPoolExecutor

from toolkit import HERE, TARGETS, archive, installed, read_archive, write_archive

SOURCES = HERE.parent / "src" / "cuda" / "kernels"


def codebook(name: str) -> list[str]:
    """The definitions that give a format its codebook, if it has one. IQ1_M has IQ1_S's."""
    file = HERE.parent / "codebooks" / f"{name.replace('IQ1_M', 'IQ1_S')}.bin"
    if not file.exists():
        return []
    words = [f"{word}u" for (word,) in struct.iter_unpack("<I", file.read_bytes())]
    return [f"-DLEVELS={','.join(words[:4])}", f"-DCODEBOOK={','.join(words[4:])}"]


def modules() -> dict[str, list[str]]:
    """Each module's name, with its source and definitions. The variants are listed in the sources."""
    plain = ["rows", "experts", "heads", "compressed", "hyper_connection", "recurrent"]
    found = {name: [f"{name}.cu"] for name in plain}
    for name in re.findall(r"^constexpr BlockFormat (\w+) =", (SOURCES / "formats.cuh").read_text(), re.MULTILINE):
        found[f"matmul_{name}"] = ["matmul.cu", f"-DFORMAT={name}", f"-DFORMAT_{name}=1", *codebook(name)]
    table = re.findall(r"^// +(\d+) +(\d+) +(yes|no)\b", (SOURCES / "flash.cuh").read_text(), re.MULTILINE)
    for key, value, latent in table:
        definitions = [f"-DKEY={key}", f"-DVALUE={value}", f"-DLATENT={int(latent == 'yes')}"]
        found[f"attention_{key}_{value}"] = ["attention.cu", *definitions]
    return found


def compile_module(library: str, target: int, source: str, *definitions: str) -> str:
    # NVRTC looks for its built-ins by name, and finds them only if they are loaded.
    ctypes.CDLL(library.replace("libnvrtc.so.12", "libnvrtc-builtins.so.12.0"))
    nvrtc, program, size = ctypes.CDLL(library), ctypes.c_void_p(), ctypes.c_size_t()

    def read(what: str) -> str:
        getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
        text = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{what}")(program, text)
        return text.value.decode()

    options = [f"--gpu-architecture=compute_{target}", "--std=c++17", f"-I{SOURCES}", *definitions]
    listed = (ctypes.c_char_p * len(options))(*(option.encode() for option in options))
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), (SOURCES / source).read_bytes(), source.encode(), 0, None, None)
    if nvrtc.nvrtcCompileProgram(program, len(options), listed):
        sys.exit(f"{source} {' '.join(definitions)}:\n{read('ProgramLog')}")
    return read("PTX")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="write nothing, and fail if the PTX is not current")
    args = parser.parse_args()
    library = str(installed("nvidia-cuda-nvrtc-cu12", "libnvrtc.so.12"))
    with ProcessPoolExecutor() as pool:
        for target in TARGETS:
            jobs = {name: pool.submit(compile_module, library, target, *how) for name, how in modules().items()}
            compiled = {name: job.result() for name, job in jobs.items()}
            if not archive(target).exists() or read_archive(target) != compiled:
                if args.check:
                    sys.exit(f"{archive(target).name} is not what the kernels compile to; run kernels/ptx/build.py")
                write_archive(target, compiled)
            print(f"compute_{target}: {len(compiled)} modules, {sum(map(len, compiled.values())) >> 10} KiB of PTX")
    return 0


if __name__ == "__main__":
    sys.exit(main())
