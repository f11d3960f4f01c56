"""Compiles the bridge against the user's torch, and the Cython modules over it."""

import hashlib
import os
import shlex
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import user_torch
from Cython.Build import cythonize
from setuptools import Extension
from setuptools.command.build_ext import build_ext
from user_torch import Torch

PACKAGE = Path("stagegrad")
CORE = "stagegrad._core"

# For `make test-asan`.
SANITIZE = os.environ.get("STAGEGRAD_SANITIZE") == "1"
_SANITIZER_FLAGS = ["-O1", "-g1", "-fsanitize=address", "-fno-omit-frame-pointer"]
_BOUNDS_CHECKS = ["-D_GLIBCXX_ASSERTIONS", "-DSTAGEGRAD_POISON_ARENAS"]
FLAGS = ["-fPIC", "-fvisibility=hidden"]
FLAGS += _SANITIZER_FLAGS + _BOUNDS_CHECKS if SANITIZE else ["-O2", "-g0", "-DNDEBUG"]

_PROBE = {
    17: "#include <variant>\nint main() { return std::get<0>(std::variant<int>(0)); }",
    20: "#include <bit>\n#include <concepts>\nstatic_assert(__cplusplus >= 202002L);\n"
    "template <std::integral T> T f(T x) { return std::bit_cast<T>(x); }\n"
    "int main() { return f(0); }",
}


def extensions() -> list[Extension]:
    """Return one extension per Cython module."""
    return [
        Extension(".".join(source.with_suffix("").parts), [str(source)], language="c++")
        for source in sorted(PACKAGE.rglob("*.pyx"))
    ]


def compiler_for(torch: Torch) -> list[str]:
    """Return the C++ compiler's command, or stop with what to install."""
    name = os.environ.get("CXX") or sysconfig.get_config_var("CXX") or "c++"
    command = [*shlex.split(name), f"-std=c++{torch.cxx_standard}"]
    advice = (
        f"torch {torch.version} needs a C++{torch.cxx_standard} compiler, such as GCC 11 or "
        "Clang 14 or newer. Install one (on Debian or Ubuntu: apt install g++), or name it in CXX."
    )
    try:
        probe = subprocess.run(
            [*command, "-fsyntax-only", "-x", "c++", "-"],
            input=_PROBE[torch.cxx_standard],
            capture_output=True,
            text=True,
            check=False,
        )
    except OSError:
        raise SystemExit(f"The C++ compiler `{name}` was not found. {advice}") from None
    if probe.returncode:
        raise SystemExit(f"The C++ compiler `{name}` is too old. {advice}\n{probe.stderr[:1000]}")
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        raise SystemExit("Python.h is missing. On Debian or Ubuntu: apt install python3-dev")
    return command


def compile_bridge(torch: Torch, compiler: list[str]) -> Path:
    """Compile the one file that includes torch's headers, unless nothing has changed."""
    include = torch.root / "include"
    command = [*compiler, *FLAGS, *shlex.split(os.environ.get("CXXFLAGS", ""))]
    command += ["-Wall", "-Wno-invalid-offsetof", "-DUSE_ROCM" if torch.hip else "-UUSE_ROCM"]
    command += [f"-I{sysconfig.get_path('include')}", "-iquote", str(PACKAGE / "csrc")]
    identity = hashlib.sha256(repr((command, torch.version, torch.git_version)).encode())
    for source in sorted(path for path in (PACKAGE / "csrc").rglob("*") if path.is_file()):
        identity.update(source.read_bytes())
    target = Path("build", "bridge", f"{identity.hexdigest()[:16]}.o")
    if not target.exists():
        print(f"compiling the bridge against torch {torch.version}", file=sys.stderr)
        target.parent.mkdir(parents=True, exist_ok=True)
        partial = target.with_suffix(f".{os.getpid()}")
        for folder in (include, include / "torch/csrc/api/include"):
            command += ["-isystem", str(folder)]
        source = PACKAGE / "csrc" / "bridge.cpp"
        subprocess.run([*command, "-c", str(source), "-o", str(partial)], check=True)
        partial.replace(target)
    return target


class BuildExtensions(build_ext):
    """Builds every module afresh: a stale one would carry another torch's pin."""

    def run(self) -> None:
        """Build, then record the torch that was built against."""
        torch = user_torch.find()
        if torch is None:
            raise SystemExit("stagegrad is compiled against torch. Install torch first.")
        self.force = True
        self.torch = torch
        self.cxx = compiler_for(torch)
        in_place = self.inplace or self.editable_mode
        super().run()
        folder = PACKAGE if in_place else Path(self.build_lib, PACKAGE)
        (folder / "_built_for.py").write_text(
            f'"""The torch that the extension was compiled against."""\n\n'
            f"VERSION = {torch.version!r}\nGIT_VERSION = {torch.git_version!r}\n"
            f"HIP = {bool(torch.hip)}\n"
        )

    def build_extensions(self) -> None:
        """Build the Cython modules while the bridge compiles, and link the core last."""
        with ThreadPoolExecutor(1) as pool:
            bridge = pool.submit(compile_bridge, self.torch, self.cxx)
            for extension in sorted(self.extensions, key=lambda e: e.name == CORE):
                self._translate(extension)
                if extension.name == CORE:
                    extension.extra_objects = [str(bridge.result())]
                    # No rpath: torch is imported first, and its libraries are then loaded.
                    extension.library_dirs = [str(self.torch.root / "lib")]
                    extension.libraries = ["c10", "torch_cpu", "torch_python"]
                self.build_extension(extension)

    def _translate(self, extension: Extension) -> None:
        directives = {"language_level": 3, "binding": True, "auto_pickle": False}
        (translated,) = cythonize(
            extension, build_dir="build/cython", compiler_directives=directives, quiet=True
        )
        extension.sources = translated.sources
        extension.include_dirs = [str(PACKAGE)]
        extension.extra_compile_args = [self.cxx[-1], *FLAGS]
        extension.extra_link_args = ["-fsanitize=address"] if SANITIZE else []
