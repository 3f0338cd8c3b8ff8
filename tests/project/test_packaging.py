"""The wheel has the whole package, and finds its recipes away from the checkout."""

import shutil
import subprocess
import sys
import zipfile

import pytest
from commands import ROOT


@pytest.mark.slow
def test_the_wheel_carries_every_file_and_the_recipes(tmp_path):
    pytest.importorskip("setuptools", "70.1")
    source, site = tmp_path / "source", tmp_path / "site"
    for folder in ("lean_trainer", "recipes"):
        shutil.copytree(ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__", ".*"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    files = {path.relative_to(source).as_posix() for path in source.glob("*/**/*") if path.is_file()}
    build = "from setuptools.build_meta import build_wheel; build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    with zipfile.ZipFile(next(source.glob("dist/*.whl"))) as wheel:
        packed = {name.replace("lean_trainer/_shipped/", "recipes/") for name in wheel.namelist()}
        wheel.extractall(site)
    assert {name for name in packed if ".dist-info/" not in name} == files, "Update `packages` in pyproject.toml."
    assert "lean_trainer/py.typed" in packed
    assert (
        "lean-trainer = lean_trainer._recipes.cli:main" in next(site.glob("*.dist-info/entry_points.txt")).read_text()
    )
    listed = subprocess.check_output([sys.executable, "-S", "-m", "lean_trainer", "ls"], cwd=site, text=True)
    assert "quickstart" in listed
