#!/usr/bin/env bash
# Runs the core's tests against a copy of the package that is built with AddressSanitizer and
# bounds checks. Arguments, if there are any, go to pytest in place of the default tests.
set -euo pipefail

root=$(cd "$(dirname "$0")/.." && pwd)
copy=$root/build/asan

# The compiled bridge in $copy/build is kept: it is named after its sources and flags.
mkdir -p "$copy"
cd "$copy"
rm -rf stagegrad _build tests docs examples
tar -C "$root" --exclude='*.so' --exclude=__pycache__ --exclude=_built_for.py -cf - \
    stagegrad _build tests docs examples setup.py pyproject.toml README.md CONTRIBUTING.md \
    CHANGELOG.md LICENSE | tar -xf -
STAGEGRAD_SANITIZE=1 python setup.py --quiet build_ext --inplace

# Python does not link libstdc++, and the sanitizer must find __cxa_throw when it starts.
read -ra cxx <<<"${CXX:-c++}"
preload=
for library in libasan.so libstdc++.so; do
    path=$("${cxx[@]}" -print-file-name=$library)
    if [[ ! -e $path ]]; then
        echo "${cxx[0]} has no $library. Name a GCC that has it in CXX." >&2
        exit 1
    fi
    preload+="$path "
done

# Python and torch never free their globals, so a leak report would be all noise.
# Python's own allocator would hide small objects from the sanitizer.
sanitized() {
    LD_PRELOAD=$preload ASAN_OPTIONS=detect_leaks=0:${ASAN_OPTIONS:-} PYTHONMALLOC=malloc \
        PYTHONPATH=$copy python "$@"
}

# The check and the tests share a process, so an editable install cannot slip in between.
# Only Python's streams are captured, or a report would be lost with the process.
run_tests() {
    sanitized - "$@" <<'PYTHON'
import sys
from pathlib import Path

import pytest

import stagegrad

binaries = [
    Path(module.__file__)
    for name, module in sys.modules.items()
    if name.startswith("stagegrad.") and module.__file__.endswith(".so")
]
assert binaries, f"{stagegrad.__file__} loaded no extension"
for binary in binaries:
    assert binary.is_relative_to(Path("stagegrad").resolve()), f"{binary} is not the copy"
    assert b"__asan_init" in binary.read_bytes(), f"{binary} is not sanitized"
print(f"testing {len(binaries)} sanitized modules in {Path.cwd()}")
sys.exit(pytest.main(["--capture=sys", "-p", "no:cacheprovider", *sys.argv[1:]]))
PYTHON
}

if (($#)); then
    run_tests "$@"
else
    # Tests that start other processes or a compiler are slow, and add nothing of the core.
    run_tests tests -m "not multiprocess" -k "not inductor and not warm_cache"
fi
