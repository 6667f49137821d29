"""Builds a wheel for each supported Python, which needs nothing but that Python and glibc.

auditwheel would leave libstdc++ to the system, whose copy is often older than the compiler's. Here
it goes inside too, with its symbols renamed: torch loads the system's into the same process, and
two copies that share symbols corrupt each other's locales.
"""

import argparse
import json
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
PREFIX = Path(sys.base_prefix).resolve()
PYTHONS = ["3.12", "3.13", "3.14"]
CURRENT = "{}.{}".format(*sys.version_info)
CONDA = shutil.which("micromamba") or shutil.which("mamba") or "conda"
# One unwinder must serve the whole process, and every system has it.
LEFT_TO_THE_SYSTEM = "libgcc_s.so.1"
# Those of ./dev's own build, so that ccache has every object.
BUILD_SETTINGS = [
    "-Cbuild-dir=build/wheel-{cache_tag}",
    "-Ccmake.build-type=",
    "-Ccmake.define.CMAKE_CXX_FLAGS=-O2",
    "-Ccmake.define.CMAKE_CXX_COMPILER=g++",
    "-Ccmake.define.CMAKE_CXX_COMPILER_LAUNCHER=ccache",
]


def run(*command: str | Path) -> str:
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if done.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{done.stdout}")
    return done.stdout


def is_elf(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"\x7fELF"


def libraries_of(programs: list[Path]) -> dict[str, Path]:
    """The environment's libraries that they load, directly or not, by the name asked for."""
    loaded = re.findall(r"(\S+) => (.+) \(0x", run("ldd", *programs))
    found = {name: Path(path).resolve() for name, path in loaded if name != LEFT_TO_THE_SYSTEM}
    return {name: path for name, path in found.items() if path.is_relative_to(PREFIX)}


def private(name: str) -> str:
    """A name that no other package's copy has, since the loader takes one for another."""
    return name.replace(".so", "-viceroy.so", 1)


def bundle(package: Path, scratch: Path) -> list[Path]:
    """Returns the libraries that it has copied in."""
    programs = [path for path in package.rglob("*") if path.is_file() and is_elf(path)]
    libraries = libraries_of(programs)
    folder = package / "_libraries"
    folder.mkdir()
    copies = [Path(shutil.copy(path, folder / private(name))) for name, path in libraries.items()]
    symbols = run("nm", "-Dj", "--defined-only", libraries["libstdc++.so.6"]).split()
    names = {symbol.partition("@")[0] for symbol in symbols if symbol.startswith("_")}
    renames = scratch / "renames"
    renames.write_text("".join(f"{name} {name}.viceroy\n" for name in sorted(names)))
    for path in programs + copies:
        run("strip", "--strip-unneeded" if path in copies else "--strip-debug", path)
        # One change at a time, since patchelf mixes them up.
        run("patchelf", "--rename-dynamic-symbols", renames, path)
        needed = run("patchelf", "--print-needed", path).split()
        for name in libraries.keys() & needed:
            run("patchelf", "--replace-needed", name, private(name), path)
        if path in copies:
            run("patchelf", "--set-soname", path.name, path)
        place = folder.relative_to(path.parent, walk_up=True)
        run("patchelf", "--force-rpath", "--set-rpath", f"$ORIGIN/{place}", path)
    return list(libraries.values())


def add_licences(libraries: list[Path], folder: Path) -> None:
    wanted = {str(path.relative_to(PREFIX)) for path in libraries}
    lines = ["The libraries in viceroy/_libraries are conda-forge's builds of these packages.\n"]
    folder.mkdir(parents=True)
    for record in sorted((PREFIX / "conda-meta").glob("*.json")):
        package = json.loads(record.read_text())
        if wanted.intersection(package["files"]):
            lines.append(f"{package['name']} {package['version']}: {package['license']}")
            texts = Path(package["extracted_package_dir"], "info", "licenses")
            if texts.exists():
                shutil.copytree(texts, folder / package["name"])
    (folder / "README").write_text("\n".join(lines) + "\n")


def platform_tag(package: Path) -> str:
    programs = [path for path in package.rglob("*") if path.is_file() and is_elf(path)]
    minor = max(map(int, re.findall(r"GLIBC_2\.(\d+)", run("objdump", "-p", *programs))))
    return f"manylinux_2_{max(minor, 28)}_{run('uname', '-m').strip()}"


def python_of(version: str) -> Path:
    """Another version gets a small environment in build/. Compilers and libraries are ./dev's."""
    if version == CURRENT:
        return Path(sys.executable)
    prefix = ROOT / "build" / f"python{version}"
    if not (prefix / "complete").exists():
        shutil.rmtree(prefix, ignore_errors=True)
        packages = [f"python={version}", "pip", "scikit-build-core"]
        run(CONDA, "create", "-yq", "-p", prefix, "--override-channels", "-cconda-forge", *packages)
        (prefix / "complete").touch()
    return prefix / "bin" / "python"


def build(version: str, destination: Path) -> Path:
    pip = [python_of(version), "-m", "pip", "wheel", "--no-build-isolation", "--no-deps"]
    wheel = [sys.executable, "-m", "wheel"]
    settings = [
        *BUILD_SETTINGS,
        f"-Ccmake.define.VICEROY_PREFIX={PREFIX}",
        "-Ccmake.define.VICEROY_KERNEL=ON",
    ]
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        run(*pip, *settings, "-w", name, ROOT)
        (plain,) = scratch.glob("*.whl")
        run(*wheel, "unpack", "-d", scratch / "unpacked", plain)
        (tree,) = (scratch / "unpacked").iterdir()
        (metadata,) = tree.glob("*.dist-info")
        add_licences(bundle(tree / "viceroy", scratch), metadata / "licenses" / "bundled")
        tags = metadata / "WHEEL"
        tags.write_text(re.sub(r"linux_\w+", platform_tag(tree / "viceroy"), tags.read_text()))
        run(*wheel, "pack", "-d", scratch / "unpacked", tree)
        (built,) = (scratch / "unpacked").glob("*.whl")
        destination.mkdir(parents=True, exist_ok=True)
        return Path(shutil.copy(built, destination))


def main() -> None:
    parser = argparse.ArgumentParser("./dev wheel", description=__doc__.splitlines()[0])
    parser.add_argument("folder", nargs="?", type=Path, default=ROOT / "dist")
    parser.add_argument("--python", action="append", choices=PYTHONS, help="only for this one")
    options = parser.parse_args()
    for version in options.python or PYTHONS:
        print(build(version, options.folder), flush=True)


if __name__ == "__main__":
    main()
