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

from engine.config import Machine
from engine.ood_command import OodCommand
from engine.ood_config import OodConfig
from util.config import Parser, add_flags, add_section_flags, override
from util.errors import one_line_errors
from util.process import keep_freed_memory


def get_parser() -> Parser:
    parser = Parser(__doc__)
    add_flags(parser, OodCommand, "what to do")
    add_section_flags(parser, OodConfig())
    add_flags(parser, Machine, "machine")
    return parser


@one_line_errors()
def main(argv: Sequence[str] | None = None) -> None:
    typed = vars(get_parser().parse_args(argv))
    command, machine = override(OodCommand(), typed), override(Machine(), typed)
    flags = command.checked_flags(typed)
    keep_freed_memory()

    from engine.devices import Hardware  # torch is slow to import
    from engine.ood_jobs import evaluate_runs, run_method
    from util.distributed import process_group

    hardware = Hardware(machine)
    with process_group(hardware.device):
        (evaluate_runs if command.eval else run_method)(command, flags, hardware)


if __name__ == "__main__":
    main()
