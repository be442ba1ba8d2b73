"""Compiles the CUDA kernels to the PTX that kvern-cuda ships.

    pip install nvidia-cuda-nvrtc-cu12==12.2.140
    python scripts/build/compile_cuda.py          # after changing a kernel
    python scripts/build/compile_cuda.py --check  # fails if what is shipped is out of date

It needs no GPU and no toolkit. NVRTC's version sets the oldest driver that can load the result.
"""

import argparse
import ctypes
import gzip
import importlib.metadata
import os
import re
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

NVRTC_PACKAGE = "nvidia-cuda-nvrtc-cu12"
NVRTC_VERSION = "12.2.140"
CRATE = Path(__file__).resolve().parents[2] / "crates" / "kvern-cuda"
KERNELS = CRATE / "kernels"
TARGETS = ["80", "90a"]
# The kernels that are compiled more than once, with the macro that differs.
VARIANTS = {
    "decode": ("SETS", [1, 2, 3]),
    "delta": ("SIZE", [64, 128]),
    "delta_chunks": ("SIZE", [64, 128]),
    "expand": ("COLUMNS", [128, 256, 512]),
    "expanded": ("COLUMNS", [128, 256, 512]),
    "gla": ("SIZE", [64, 128]),
    "gla_chunks": ("SIZE", [64, 128]),
    "grouped": ("TOKENS", [16, 64, 128]),
    "matmul": ("TOKENS", [16, 64, 128]),
    "matvec_few": ("GROUPS", [1, 2]),
    "moments": ("TOKENS", [32, 128]),
    "prefill": ("COLUMNS", [64, 128]),
    "seal": ("SPILLS", [0, 1]),
}


@dataclass(frozen=True)
class Module:
    name: str
    source: Path
    options: tuple[str, ...]
    target: str

    @property
    def path(self) -> Path:
        return CRATE / "ptx" / self.target / f"{self.name}.ptx.gz"


def modules() -> list[Module]:
    found = []
    for source in sorted(KERNELS.rglob("*.cu")):
        forms: list[tuple[str, tuple[str, ...]]] = [(source.stem, ())]
        if source.stem in VARIANTS:
            macro, values = VARIANTS[source.stem]
            forms = [
                (f"{source.stem}_{value}", (f"-D{macro}={value}",)) for value in values
            ]
        found += [
            Module(name, source, opts, target)
            for name, opts in forms
            for target in TARGETS
        ]
    return found


def load_nvrtc() -> ctypes.CDLL:
    try:
        package = importlib.metadata.distribution(NVRTC_PACKAGE)
    except importlib.metadata.PackageNotFoundError:
        package = None
    if package is None or package.version != NVRTC_VERSION:
        sys.exit(f"this needs `pip install {NVRTC_PACKAGE}=={NVRTC_VERSION}`")
    folder = Path(str(package.locate_file("nvidia/cuda_nvrtc/lib")))
    ctypes.CDLL(str(next(folder.glob("libnvrtc-builtins.so*"))))
    return ctypes.CDLL(str(next(folder.glob("libnvrtc.so*"))))


def compile_module(module: Module) -> bytes:
    nvrtc, program = load_nvrtc(), ctypes.c_void_p()

    def fetch(what: str) -> bytes:
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
        text = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{what}")(program, text)
        return text.value

    source = module.source.relative_to(KERNELS).as_posix()
    text = module.source.read_bytes()
    nvrtc.nvrtcCreateProgram(
        ctypes.byref(program), text, source.encode(), 0, None, None
    )
    options = [
        f"-arch=compute_{module.target}",
        "-std=c++17",
        "-default-device",
        f"-I{KERNELS}",
    ]
    encoded = [option.encode() for option in [*options, *module.options]]
    arguments = (ctypes.c_char_p * len(encoded))(*encoded)
    status = nvrtc.nvrtcCompileProgram(program, len(encoded), arguments)
    log = fetch("ProgramLog").decode().strip()
    if status != 0 or log:
        sys.exit(f"{module.name} for compute_{module.target}:\n{log}")
    # The first line tells the emulator what to compile in this module's place.
    header = " ".join(["// module", module.name, source, *module.options]).encode()
    return header + b"\n" + re.sub(rb"(?m)^\s*(//.*)?\n", b"", fetch("PTX"))


def is_shipped(module: Module, ptx: bytes) -> bool:
    return module.path.exists() and gzip.decompress(module.path.read_bytes()) == ptx


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--check", action="store_true", help="compare, and write nothing"
    )
    parser.add_argument("names", nargs="*", help="only these modules")
    arguments = parser.parse_args()
    chosen = [m for m in modules() if not arguments.names or m.name in arguments.names]
    if not chosen:
        sys.exit(f"there is no module among {arguments.names}")
    with ProcessPoolExecutor(os.cpu_count()) as pool:
        compiled = zip(chosen, pool.map(compile_module, chosen), strict=True)
        changed = [
            (module, ptx) for module, ptx in compiled if not is_shipped(module, ptx)
        ]
    leftovers = set((CRATE / "ptx").rglob("*.ptx.gz")) - {
        module.path for module in modules()
    }

    if arguments.check:
        stale = [module.path for module, _ in changed] + sorted(leftovers)
        if stale:
            names = ", ".join(str(path.relative_to(CRATE)) for path in stale)
            sys.exit(
                f"out of date: {names}\nrun `python scripts/build/compile_cuda.py`"
            )
        print(f"all {len(chosen)} modules are what their sources compile to")
        return
    for module, ptx in changed:
        module.path.parent.mkdir(parents=True, exist_ok=True)
        module.path.write_bytes(gzip.compress(ptx, mtime=0))
    for path in leftovers:
        path.unlink()
    print(f"wrote {len(changed)} of {len(chosen)} modules")


if __name__ == "__main__":
    main()
