"""The shell scripts: what they launch, and the table that they end with."""

import json
import shutil
import sys
from pathlib import Path

import pytest

from engine.config.command import ood_parser, open_world_parser
from engine.config.ood_presets import make_ood_config
from engine.config.open_world_presets import make_config
from evaluation.tables import spread_table
from scripts import tabulate
from scripts.programs_to_evaluate import programs
from tests.conftest import ROOT, command, read

RECORDER = f"""#!/bin/sh
"exec" "{sys.executable}" "-S" "$0" "$@"
import json, os, sys
print(json.dumps(sys.argv[1:]))
sys.exit(os.environ.get("FAIL_ON") in sys.argv)
"""


@pytest.fixture
def calls(tmp_path):
    """Runs a script with an interpreter that only prints its arguments, and returns those."""
    (tmp_path / "python").write_text(RECORDER)
    (tmp_path / "python").chmod(0o755)

    def run(script, *flags, **environment):
        environment = {"PYTHON": str(tmp_path / "python"), "NPROC": "4"} | environment
        done = command("bash", f"scripts/{script}.sh", *flags, env=environment)
        return done.returncode, [json.loads(line) for line in done.stdout.splitlines()]

    return run


@pytest.fixture
def launches(calls):
    """Runs a script likewise, and returns the parsed flags of each run that it starts."""

    def run(script, *flags, **environment):
        status, lines = calls(script, *flags, **environment)
        lines = [line for line in lines if line[1] == "torch.distributed.run"]
        is_ood = lines[0][5].endswith("main_ood.py")
        parser = ood_parser(None) if is_ood else open_world_parser(None)
        return status, [vars(parser.parse_args(line[6:])) for line in lines]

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


def test_one_process_needs_no_torchrun(calls):
    _, (first, *_) = calls("all_tasks", NPROC="1")
    assert first[:3] == [str(ROOT / "main_open_world.py"), "--task", "1"]
    _, (first, *_) = calls("all_tasks", NPROC="1", LAUNCH="--nnodes 2")
    assert first[:4] == ["-m", "torch.distributed.run", "--nnodes", "2"]


@pytest.mark.parametrize(
    ("flags", "program"),
    [
        ("--help-all", "open_world"),
        ("--method vos --mistyped", "ood"),
        ("--benchmark voc --data nowhere", "ood"),
        ("--ood-sets coco", "ood"),
        ("--benchmark nothing", "open_world"),
    ],
)
def test_without_runs_run_eval_asks_the_program_that_knows_the_flags(
    flags, program, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    assert programs(flags.split()) == [program] and not capsys.readouterr().out


def test_the_scores_table_comes_from_one_run(calls, trained, tmp_path):
    _, (training, tabulating) = calls("ablate_scores", "--output", tmp_path)
    shutil.copytree(trained / "task1", Path(training[-1], "task1"))
    assert tabulating[:2] == ["-m", "scripts.tabulate"]
    tabulate.main(tabulating[2:])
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
