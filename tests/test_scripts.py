"""The shell scripts: what they launch, and one of them for real."""

import json
import shutil
import sys

import pytest

import main_ood
import main_open_world
from engine.config.ood_presets import make_ood_config
from engine.config.open_world_presets import make_config
from evaluation.tables import spread_table
from tests.conftest import QUICK, ROOT, command, read

RECORDER = f"""#!/bin/sh
"exec" "{sys.executable}" "-S" "$0" "$@"
import json, os, sys
print(json.dumps(sys.argv[1:]))
sys.exit(os.environ.get("FAIL_ON") in sys.argv)
"""


@pytest.fixture
def launches(tmp_path):
    """Runs a script with an interpreter that only prints its arguments."""
    (tmp_path / "python").write_text(RECORDER)
    (tmp_path / "python").chmod(0o755)

    def run(script, *flags, **environment):
        environment |= {"PYTHON": str(tmp_path / "python"), "NPROC": "4"}
        done = command("bash", f"scripts/{script}.sh", *flags, env=environment)
        lines = [json.loads(line) for line in done.stdout.splitlines()]
        typed = [line[6:] for line in lines if line[1] == "torch.distributed.run"]
        main = main_ood if "main_ood.py" in done.stdout else main_open_world
        return done.returncode, [vars(main.get_parser().parse_args(flags)) for flags in typed]

    return run


@pytest.mark.parametrize(
    ("script", "rows"),
    [("scores", 1), ("components", 7), ("groupings", 4), ("cues", 6), ("pseudo_count", 8)],
)
def test_an_ablation_trains_each_row_and_seed_apart(launches, script, rows):
    status, runs = launches(f"ablate_{script}", "--data", "my data", "--output=o", SEEDS="1 2")
    assert status == 0
    assert (
        len({make_config(run, 1) for run in runs}) == len({r["output"] for r in runs}) == 2 * rows
    )
    assert {(run["data"], run["geometry"], run["output"][:2]) for run in runs} == {
        ("my data", "omnidata", "o/")
    }


@pytest.mark.parametrize(
    ("script", "rows"),
    [
        ("ood_table", 6),
        ("ablate_sr_vae", 5),
        ("incremental_table", 6),
        ("open_vocabulary_table", 2),
    ],
)
def test_an_ood_table_trains_each_row_and_seed_apart(launches, script, rows):
    status, (*runs, last) = launches(script, "--data=my data", SEEDS="1 2")
    assert status == 0 and last["eval"]
    assert len(set(map(make_ood_config, runs))) == len({r["output"] for r in runs}) == 2 * rows
    assert all(run["output"].startswith(last["output"] + "/") for run in runs)


def test_all_tasks_run_in_order_and_stop_at_an_error(launches):
    status, runs = launches("all_tasks", "--benchmark", "sowod", "--geometry", "maps")
    assert (status, [run.get("task") for run in runs]) == (0, [1, 2, 3, 4, None])
    assert {(run["benchmark"], run["geometry"], run.get("output")) for run in runs} == {
        ("sowod", "maps", None)
    }
    status, runs = launches("all_tasks", FAIL_ON="2")
    assert (status, len(runs)) == (1, 2)


def test_the_scores_table_comes_from_one_run(tmp_path):
    done = command(
        "bash", "scripts/ablate_scores.sh", "--benchmark", "scenes", "--output", tmp_path, *QUICK
    )
    assert done.returncode == 0, done.stderr
    recall = read(tmp_path / "o1o/seed42/task1/metrics.json")["by_scoring"]["sum"]["unknown_recall"]
    assert f'"o1o, sum",1,{recall:.1f},' in (tmp_path / "table.csv").read_text()
    assert (tmp_path / "table.png").exists()


def test_spread_over_seeds():
    names = ("unknown_recall", "map_both", "unknown_recall_at_10", "unknown_ap")
    table = spread_table({"a": [dict.fromkeys(names, value) for value in (1, 3, 5)]})
    assert table[1][:3] == ["a", "3", "3.0 ± 2.0"]


def test_an_old_python_is_named_before_anything_is_installed(tmp_path):
    shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    old = f'#!/bin/sh\nexec "{sys.executable}" -c "import sys; sys.version_info = 3, 10, 9; $2"\n'
    (tmp_path / "old").write_text(old)
    (tmp_path / "old").chmod(0o755)
    done = command("bash", tmp_path / "scripts/demo.sh", env={"PYTHON": str(tmp_path / "old")})
    assert done.returncode == 1 and "older than Python 3.11.4" in done.stderr
    assert not (tmp_path / ".venv").exists()
