import os
import subprocess
import sys

from tests.helpers import ROOT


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
