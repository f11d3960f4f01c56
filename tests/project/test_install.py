"""Building against the user's torch, and saying what is wrong where that cannot be done."""

import os
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
import torch
from support import each

pytestmark = [pytest.mark.multiprocess, pytest.mark.compiler]

ROOT = Path(__file__).resolve().parents[2]


def python(*arguments, cwd=ROOT, **environment):
    return subprocess.run(
        [sys.executable, *arguments],
        cwd=cwd,
        env=os.environ | {name: str(value) for name, value in environment.items()},
        capture_output=True,
        text=True,
        timeout=300,
    )


@pytest.fixture
def build(monkeypatch):
    """The build backend's modules, by name."""
    monkeypatch.syspath_prepend(ROOT / "_build")
    monkeypatch.chdir(ROOT)
    return lambda name: __import__(name)


def fake_torch(folder, version):
    (folder / "torch").mkdir()
    (folder / "torch" / "version.py").write_text(f"__version__ = {version!r}\ngit_version = 'f00'")
    (folder / "torch" / "__init__.py").write_text(
        "from . import version\n__version__ = version.__version__\nversion.hip = None"
    )
    return folder / "torch"


def test_finds_the_installed_torch_and_asks_for_no_other(build):
    found = build("user_torch").find()
    assert found.root == Path(torch.__file__).parent
    assert found.pin == f"torch=={torch.__version__.partition('+')[0]}"
    assert build("backend").get_requires_for_build_wheel() == []


def test_asks_for_torch_where_pip_shows_that_there_is_none(build, monkeypatch):
    monkeypatch.setattr(build("user_torch"), "find", lambda: None)
    monkeypatch.setattr(sys, "prefix", "/elsewhere")
    (requirement,) = build("backend").get_requires_for_build_wheel()
    assert requirement.startswith("torch>=2.11")


def test_stops_where_the_installer_hides_the_environment(build, monkeypatch):
    monkeypatch.setattr(build("user_torch"), "find", lambda: None)
    with pytest.raises(SystemExit, match="--no-build-isolation"):
        build("backend").get_requires_for_build_wheel()


def test_too_old_a_torch_is_refused(build, tmp_path):
    with pytest.raises(SystemExit, match=r"needs torch 2\.11 or newer"):
        build("user_torch").Torch.at(fake_torch(tmp_path, "2.9.1+cpu")).check_supported()


def test_untested_torch_builds_with_a_warning(build, tmp_path, capsys):
    build("user_torch").Torch.at(fake_torch(tmp_path, "3.1.0a0+git1")).check_supported()
    assert "not been tested with torch 3.1.0" in capsys.readouterr().err


@each("compiler,message", [("no-such-compiler", "was not found"), ("false", "is too old")])
def test_compiler_is_checked_first(build, monkeypatch, compiler, message):
    monkeypatch.setenv("CXX", compiler)
    with pytest.raises(SystemExit, match=f"{message}.*apt install g"):
        build("extensions").compiler_for(build("user_torch").find())


def test_bridge_is_recompiled_only_when_its_own_sources_change(build, monkeypatch, tmp_path):
    package = tmp_path / "stagegrad"
    (package / "csrc" / "base").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    extensions, found = build("extensions"), build("user_torch").find()
    compiler = extensions.compiler_for(found)

    def compiled_after_writing(name, text):
        (package / name).write_text(text)
        target = extensions.compile_bridge(found, compiler)
        return target, target.stat().st_mtime_ns

    first = compiled_after_writing("csrc/bridge.cpp", "int a;")
    assert compiled_after_writing("_core.pyx", "pass") == first
    assert compiled_after_writing("csrc/base/more.h", "int b;")[0] != first[0]


def test_sdist_has_all_that_a_build_needs(tmp_path):
    code = "import sys, backend; print(backend.build_sdist(sys.argv[1]))"
    made = python("-c", code, tmp_path, PYTHONPATH=ROOT / "_build")
    assert made.returncode == 0, made.stderr
    with tarfile.open(tmp_path / made.stdout.split()[-1]) as archive:
        packed = {name.partition("/")[2] for name in archive.getnames()}
    patterns = [
        "_build/*.py",
        "stagegrad/**/*.p[xy][dxi]",
        "stagegrad/csrc/*.*",
        "stagegrad/csrc/*/*",
        "setup.py",
        "LICENSE",
    ]
    needed = {str(path.relative_to(ROOT)) for pattern in patterns for path in ROOT.glob(pattern)}
    assert "stagegrad/_core.pyx" in needed
    assert needed <= packed
    assert not any(name.endswith((".so", "_built_for.py")) for name in packed)


def test_another_torch_is_refused_with_the_cure(tmp_path):
    fake_torch(tmp_path, "2.99.0")
    error = python("-c", "import stagegrad", PYTHONPATH=tmp_path).stderr
    assert f"ImportError: stagegrad was built against torch {torch.__version__[:4]}" in error
    assert "2.99.0" in error
    assert "pip install --force-reinstall --no-deps --no-cache-dir" in error
    assert "undefined symbol" not in error


def test_report(tmp_path):
    report = python("-m", "stagegrad", cwd=tmp_path)
    assert report.returncode == 0, report.stdout + report.stderr
    assert f"running with   torch {torch.__version__}" in report.stdout
    assert "self-test      passed on cpu" in report.stdout


def test_report_where_the_extension_cannot_load(tmp_path):
    fake_torch(tmp_path, "2.99.0")
    report = python("-m", "stagegrad", PYTHONPATH=tmp_path)
    assert report.returncode == 1
    assert "running with   torch 2.99.0" in report.stdout
    assert "extension      FAILED: ImportError: stagegrad was built against" in report.stdout
    assert "Traceback" not in report.stderr
