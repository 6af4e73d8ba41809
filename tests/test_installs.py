import os
import re
import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions

import pytest

from tests.helpers import ROOT


def test_the_package_imports_nothing_that_only_developers_install():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    extras = project["optional-dependencies"]
    dev, *others = (
        {re.match(r"[\w-]+", each)[0] for each in listed}
        for listed in (extras.pop("dev"), project["dependencies"], *extras.values())
    )
    source = "\n".join(file.read_text("utf-8") for file in ROOT.glob("trl_trading/**/*.py"))
    owners = packages_distributions()
    modules = set(re.findall(r"(?m)^ *(?:from|import) (\w+)", source))
    imported = {name for module in modules for name in owners.get(module, ())}
    assert "arch" in imported and not imported & dev.difference(*others)


@pytest.mark.slow
def test_the_wheel_trains_outside_the_checkout(tmp_path):
    def run(*command, **options):
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, **options)
        assert done.returncode == 0, done.stderr
        return done

    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", "dist", ROOT)
    wheel = next((tmp_path / "dist").glob("*.whl"))
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "-t", "site", wheel)
    installed = {"env": os.environ | {"PYTHONPATH": str(tmp_path / "site")}}
    where = run(sys.executable, "-c", "import trl_trading as t; print(t.__file__)", **installed)
    assert where.stdout.startswith(str(tmp_path))
    done = run("site/bin/trl-trading", "train", "frames=4096", "out=run", **installed)
    assert done.stderr == "" and (tmp_path / "run" / "report.html").exists()


@pytest.mark.slow
@pytest.mark.parametrize("which", ["oldest", "newest"])
def test_the_quick_start_runs_on_the_oldest_and_the_newest_versions(tmp_path, which):
    if not (scripts := ROOT / ".installs" / which / "bin").is_dir():
        pytest.skip("`make test-installs` makes this environment")
    rollout = (
        "import trl_trading as tt; assert tt.make_env(tt.compose()).rollout(10).shape[1] == 10"
    )
    for command in (
        ("python", "-c", rollout),
        ("trl-trading", "train", "out=run"),
        ("trl-trading", "train", "loss=sac", "policy=lstm", "frames=4096", "out=other"),
        ("trl-trading", "compare", "runs=."),
        ("trl-trading", "export", "run=run"),
    ):
        done = subprocess.run(
            [scripts / command[0], *command[1:]], cwd=tmp_path, capture_output=True, text=True
        )
        assert (done.returncode, done.stderr) == (0, ""), command
