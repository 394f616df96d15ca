"""Train and evaluate a detector that tells out-of-distribution (OOD) objects from its own classes.

One command does every stage (training, fitting the scores and thresholds, evaluation), skips those
that are done, and resumes after an interruption.

examples:
  torchrun main_ood.py                       (SR-VAE on the built-in scenes, if there is no data/)
  torchrun --nproc-per-node 8 main_ood.py --benchmark voc --method vos --download
  python main_ood.py --eval --output runs/voc
  torchrun main_ood.py --benchmark scenes-6+4               (SR-VAE in iOD; --method plain is iOD)
  torchrun main_ood.py --benchmark scenes-open-vocabulary   (the same for OCA)

The defaults below are those of --preset paper on VOC.
"""

from collections.abc import Sequence
from typing import Any

from engine.config.command import OodCommand, run
from util.config import Parser
from util.errors import one_line_errors


def get_parser() -> Parser:
    return OodCommand.parser(__doc__)


def job(command: OodCommand, *arguments: Any) -> None:
    from engine.ood.run_method import run_method
    from engine.ood.tables import evaluate_runs  # they need torch

    (evaluate_runs if command.eval else run_method)(command, *arguments)


@one_line_errors()
def main(argv: Sequence[str] | None = None) -> None:
    run(OodCommand(), vars(get_parser().parse_args(argv)), job)


if __name__ == "__main__":
    main()
