#!/usr/bin/env python3
"""Assembles the shipped PTX as a driver would, for each generation of card, and checks what can be seen without one."""

import argparse
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from toolkit import TARGETS, installed, read_archive

# A multiprocessor's KiB of shared memory, from the table of compute capabilities in NVIDIA's programming guide.
SHARED_KIB = {75: 64, 80: 164, 86: 100, 89: 100, 90: 228, 120: 100}
REGISTERS = 65536
# The blocks that must fit one multiprocessor, so that one computes while another waits. Turing has too little room.
LEAST_BLOCKS = {"attend": 2, "attend_few": 2, "matmul_mma": 2}
# With some formats, the assembler keeps up to four words of this kernel on the stack, and reads each once in a step.
MOST_SPILLED_BYTES = {("matmul_mma", 120): 16}


@dataclass
class Kernel:
    module: str
    name: str
    capability: int
    threads: int
    registers: int
    shared_bytes: int
    local_bytes: int
    machine_code: str

    def blocks(self) -> int:
        """Registers are given out in eights, and from Ampere on a block takes 1 KiB of shared memory for the system."""
        shared = self.shared_bytes + (1024 if self.capability >= 80 else 0)
        by_registers = REGISTERS // (-(-self.registers // 8) * 8 * self.threads)
        return min(by_registers, (SHARED_KIB[self.capability] << 10) // max(shared, 1))

    def loads_ahead(self) -> int:
        """The 16-byte loads that a matrix-vector kernel's loop starts before it first reads its activations."""
        loop = self.machine_code.rsplit("BAR.SYNC", 1)[1]
        before, after = re.split(r"LDS(?:\.U)?\.128", loop, maxsplit=1)
        return 0 if "LDG.E.128" in after else before.count("LDG.E.128")

    def faults(self) -> list[str]:
        found = []
        if self.local_bytes > MOST_SPILLED_BYTES.get((self.name, self.capability), 0):
            found.append(f"{self.local_bytes} bytes of spills or stack")
        if self.blocks() < (LEAST_BLOCKS.get(self.name, 1) if self.capability >= 80 else 1):
            found.append(f"{self.blocks()} blocks fit a multiprocessor")
        if self.name in ("matmul_vec", "matmul_combine") and self.loads_ahead() < 4:
            found.append("its loads of weights do not run ahead of its arithmetic")
        return [f"{self.module} {self.name} on sm_{self.capability}: {fault}" for fault in found]


def assemble(tools: list[Path], module: str, ptx: str, capability: int) -> list[Kernel]:
    ptxas, nvdisasm = tools
    with tempfile.TemporaryDirectory() as folder:
        (source := Path(folder, "module.ptx")).write_text(ptx)
        command = [str(ptxas), "--verbose", f"--gpu-name=sm_{capability}", str(source), "-o", f"{folder}/cubin"]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode:
            sys.exit(f"{module} on sm_{capability}: {done.stderr}")
        listing = ""
        if module.startswith("matmul"):
            listing = subprocess.check_output([str(nvdisasm), "--print-code", f"{folder}/cubin"], text=True)

    def number(pattern: str, text: str) -> int:
        return int(found[1]) if (found := re.search(pattern, text)) else 0

    kernels = []
    for report in done.stderr.split("Compiling entry function '")[1:]:
        name = report.partition("'")[0]
        threads = number(r"\.maxntid (\d+)", ptx.partition(f".entry {name}(")[2])
        sizes = [number(rf"(\d+) {what}", report) for what in ["registers", "bytes smem", "bytes stack frame"]]
        code = listing.partition(f"\n.text.{name}:")[2].partition(".section")[0]
        kernels.append(Kernel(module, name, capability, threads, sizes[0], sizes[1], sizes[2], code))
    return kernels


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sm", type=int, nargs="+", choices=SHARED_KIB, default=SHARED_KIB, help="only these cards")
    parser.add_argument("--modules", default="", metavar="REGEX", help="only these modules")
    args = parser.parse_args()
    tools = [installed("nvidia-cuda-nvcc", "ptxas"), installed("nvidia-cuda-nvdisasm", "nvdisasm")]
    faults = []
    print("card    kernel            most registers  most shared bytes  most spilled bytes  fewest blocks")
    with ThreadPoolExecutor(max_workers=4) as pool:
        for capability in args.sm:
            shipped = read_archive(max(target for target in TARGETS if target <= capability))
            chosen = [module for module in shipped if re.search(args.modules, module)]
            jobs = [pool.submit(assemble, tools, module, shipped[module], capability) for module in chosen]
            kernels = [kernel for job in jobs for kernel in job.result()]
            faults += [fault for kernel in kernels for fault in kernel.faults()]
            for name in ["attend", "attend_few", "matmul_vec", "matmul_combine", "matmul_mma"]:
                if alike := [kernel for kernel in kernels if kernel.name == name]:
                    registers, shared = max(k.registers for k in alike), max(k.shared_bytes for k in alike)
                    spilled, blocks = max(k.local_bytes for k in alike), min(k.blocks() for k in alike)
                    print(f"sm_{capability:<5}{name:18}{registers:14}{shared:19}{spilled:20}{blocks:15}", flush=True)
    if faults:
        sys.exit("\n".join(faults))
    return 0


if __name__ == "__main__":
    sys.exit(main())
