#!/usr/bin/env python3
"""Builds Kvern.xcframework, the C ABI for macOS, iOS and the iOS simulator on Apple silicon.

A static library needs no Apple linker or SDK, so this works on Linux as on a Mac. It needs

    rustup target add aarch64-apple-darwin aarch64-apple-ios aarch64-apple-ios-sim
    rustup component add llvm-tools    # for --verify
"""

from __future__ import annotations

import argparse
import json
import os
import plistlib
import re
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
HEADER = ROOT / "crates/kvern-ffi/include/kvern.h"
LIBRARY = "libkvern_ffi.a"
# Xcode copies every framework's headers into one folder, where two module maps would collide.
MODULE_FOLDER = "Headers/Kvern"
# apple/Package.swift has the same.
OLDEST_MACOS, OLDEST_IOS = (13, 0), (16, 0)


class BuildError(Exception):
    """A slice cannot be built, or is not what it should be."""


@dataclass(frozen=True)
class Slice:
    target: str
    platform: str
    oldest_system: tuple[int, int]
    mach_o_platform: str
    variant: str | None = None

    @property
    def identifier(self) -> str:
        return "-".join(filter(None, [self.platform, "arm64", self.variant]))

    def description(self) -> dict[str, object]:
        """Its entry in Info.plist."""
        variant = {"SupportedPlatformVariant": self.variant} if self.variant else {}
        return {
            "BinaryPath": LIBRARY,
            "HeadersPath": "Headers",
            "LibraryIdentifier": self.identifier,
            "LibraryPath": LIBRARY,
            "SupportedArchitectures": ["arm64"],
            "SupportedPlatform": self.platform,
            **variant,
        }


SLICES = [
    Slice("aarch64-apple-darwin", "macos", OLDEST_MACOS, "macos"),
    Slice("aarch64-apple-ios", "ios", OLDEST_IOS, "ios"),
    Slice(
        "aarch64-apple-ios-sim", "ios", OLDEST_IOS, "iossimulator", variant="simulator"
    ),
]


def output_of(*command: str | Path) -> str:
    return subprocess.run(
        command, check=True, stdout=subprocess.PIPE, text=True, cwd=ROOT
    ).stdout


def check_targets() -> None:
    for piece in SLICES:
        folder = output_of(
            "rustc", "--print", "target-libdir", "--target", piece.target
        ).strip()
        if not Path(folder).is_dir():
            raise BuildError(
                f"Rust lacks {piece.target}: run `rustup target add {piece.target}`"
            )


def compile_slice(piece: Slice, is_optimised: bool) -> tuple[Path, list[str]]:
    """Returns the library, and the linker's flags for the system libraries that it needs."""
    profile = ["--release"]
    if not is_optimised:
        profile = ["--profile", "unoptimised"]
        profile += ["--config", 'profile.unoptimised.inherits="release"']
        profile += ["--config", "profile.unoptimised.opt-level=0"]
    command = [
        "cargo",
        "rustc",
        "--package",
        "kvern-ffi",
        "--lib",
        "--crate-type",
        "staticlib",
    ]
    command += ["--target", piece.target, *profile, "--message-format", "json"]
    command += ["--", "--print", "native-static-libs"]
    systems = {
        "MACOSX_DEPLOYMENT_TARGET": "{}.{}".format(*OLDEST_MACOS),
        "IPHONEOS_DEPLOYMENT_TARGET": "{}.{}".format(*OLDEST_IOS),
    }
    environment = {**os.environ, **systems}
    cargo = subprocess.run(
        command, check=False, stdout=subprocess.PIPE, cwd=ROOT, env=environment
    )

    library, flags = None, None
    for record in map(json.loads, cargo.stdout.splitlines()):
        if (
            record["reason"] == "compiler-artifact"
            and record["target"]["name"] == "kvern_ffi"
        ):
            library = Path(record["filenames"][0])
        elif record["reason"] == "compiler-message":
            message = record["message"]
            if message["message"].startswith("native-static-libs:"):
                flags = message["message"].split()[1:]
            elif message["level"] != "note":
                print(message["rendered"], file=sys.stderr)
    if cargo.returncode != 0 or library is None or flags is None:
        raise BuildError(f"cargo did not build {piece.target}")
    return library, flags


def module_map(linker_flags: list[str]) -> str:
    """Whoever imports the module then links what it needs, with no settings of their own."""
    links = set()
    words = iter(linker_flags)
    for word in words:
        if word == "-framework":
            links.add(f'link framework "{next(words)}"')
        elif word.startswith("-l"):
            links.add(f'link "{word[2:]}"')
        else:
            raise BuildError(f"a module map cannot express the linker's flag {word}")
    lines = [f'header "{HEADER.name}"', *sorted(links), "export *"]
    return "module Kvern {\n" + "".join(f"    {line}\n" for line in lines) + "}\n"


def build(framework: Path, is_optimised: bool) -> None:
    for piece in SLICES:
        library, linker_flags = compile_slice(piece, is_optimised)
        module = framework / piece.identifier / MODULE_FOLDER
        module.mkdir(parents=True)
        shutil.copyfile(library, framework / piece.identifier / LIBRARY)
        shutil.copyfile(HEADER, module / HEADER.name)
        (module / "module.modulemap").write_text(module_map(linker_flags))
    info = {
        "AvailableLibraries": [piece.description() for piece in SLICES],
        "CFBundlePackageType": "XFWK",
        "XCFrameworkFormatVersion": "1.0",
    }
    (framework / "Info.plist").write_bytes(plistlib.dumps(info))


def llvm_tool(name: str) -> Path:
    """Rust's own, since an older LLVM cannot read the bitcode in its standard library."""
    tool = (
        Path(output_of("rustc", "--print", "target-libdir").strip()).parent
        / "bin"
        / name
    )
    if not tool.is_file():
        raise BuildError(
            f"--verify needs {name}: run `rustup component add llvm-tools`"
        )
    return tool


def check_objects(library: Path, piece: Slice) -> int:
    """Checks each object's architecture, platform and oldest system, and returns their number."""
    listing = output_of(
        llvm_tool("llvm-readobj"), "--file-headers", "--macho-version-min", library
    )
    objects = listing.split("\nFile: ")[1:]
    for text in objects:
        name = text.partition("\n")[0]
        fields = dict(re.findall(r"^ *(\w+): (.*)$", text, re.MULTILINE))
        if fields["Format"] != "Mach-O arm64":
            raise BuildError(f"{name} is {fields['Format']}, not Mach-O arm64")
        # Rust's standard library is built for an iOS older than the field.
        is_old_ios = fields.get("Cmd") == "LC_VERSION_MIN_IPHONEOS"
        platform = "ios" if is_old_ios else fields.get("Platform")
        if platform != piece.mach_o_platform:
            raise BuildError(f"{name} is for {platform}, not {piece.mach_o_platform}")
        if tuple(map(int, fields["Version"].split(".")[:2])) > piece.oldest_system:
            raise BuildError(
                f"{name} needs {platform} {fields['Version']}, which is too new"
            )
    return len(objects)


def symbols(library: Path, selection: str) -> set[str]:
    flags = ["--extern-only", "--just-symbol-name", "--no-sort", "--quiet", selection]
    lines = output_of(llvm_tool("llvm-nm"), *flags, library).splitlines()
    return {line[1:] for line in lines if line.startswith("_")}


def check_symbols(library: Path, header: Path) -> int:
    """Checks that the C functions are the header's and lack no Rust, and returns their number."""
    declared = set(
        re.findall(r"\b(kvern_\w+)\(", re.sub(r"//.*", "", header.read_text()))
    )
    defined = symbols(library, "--defined-only")
    exported = {name for name in defined if name.startswith("kvern_")}
    if exported != declared or not declared:
        raise BuildError(
            f"{library} and its header differ in {sorted(exported ^ declared)}"
        )
    needed = symbols(library, "--undefined-only") - defined
    if missing := sorted(
        name for name in needed if name.startswith(("_ZN", "_R", "kvern_"))
    ):
        raise BuildError(f"{library} lacks {missing}")
    if not any(name.startswith("MTL") for name in needed):
        raise BuildError(f"{library} does not call Metal")
    return len(exported)


def verify(framework: Path) -> None:
    listed = plistlib.loads((framework / "Info.plist").read_bytes())[
        "AvailableLibraries"
    ]
    for entry, piece in zip(listed, SLICES):
        folder = framework / entry["LibraryIdentifier"]
        library, module = folder / entry["LibraryPath"], folder / MODULE_FOLDER
        objects = check_objects(library, piece)
        functions = check_symbols(library, module / HEADER.name)
        if 'link framework "Metal"' not in (module / "module.modulemap").read_text():
            raise BuildError(f"{module}'s module map does not link Metal")
        found = f"{objects} arm64 objects for {piece.mach_o_platform}"
        print(f"{piece.identifier}: {found}, with the header's {functions} functions")


def main() -> None:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter)
    add = parser.add_argument
    add("--verify", action="store_true", help="audit each slice's objects and symbols")
    add(
        "--unoptimised",
        action="store_true",
        help="build quickly, and too slow to run a model",
    )
    add(
        "--into",
        type=Path,
        default=ROOT / "apple",
        metavar="FOLDER",
        help="default: apple",
    )
    args = parser.parse_args()

    check_targets()
    if args.verify:
        llvm_tool("llvm-nm")
    args.into.mkdir(parents=True, exist_ok=True)
    framework = args.into.resolve() / "Kvern.xcframework"
    # An earlier framework stays until this one is whole.
    with tempfile.TemporaryDirectory(dir=framework.parent) as staging:
        staged = Path(staging) / framework.name
        build(staged, is_optimised=not args.unoptimised)
        if args.verify:
            verify(staged)
        if framework.exists():
            shutil.rmtree(framework)
        staged.rename(framework)
    print(framework)


if __name__ == "__main__":
    try:
        main()
    except (BuildError, OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"error: {error}")
