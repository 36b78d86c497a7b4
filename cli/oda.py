"""`memplane oda train`."""

import os
import signal
from pathlib import Path

from memplane.benchmarks.data import MAX_TEXT_BYTES, BenchmarkError, read_text
from memplane.cli.memory_files import SUFFIXES, files_under, read_document
from memplane.cli.output import CommandError, print_table, printable, progress
from memplane.cli.up import explaining_errors
from memplane.engine.config import ModelConfig

_SUFFIXES = (*SUFFIXES, ".jsonl", ".ndjson")


def train_head(model: str, paths: list[Path], out: Path, share: float | None, **sizes: int | None) -> None:
    if share is not None and not 0 < share < 1:
        raise CommandError("--share is a fraction of the steps. Give one between 0 and 1, such as 0.5.")
    if os.path.lexists(out):
        raise CommandError(f"{out} exists. Delete it, or give another --out.")
    if not out.parent.is_dir() or not os.access(out.parent, os.W_OK):
        raise CommandError(f"{out.parent} is not a writable folder. Give --out a file in one.")
    if not model:
        raise CommandError("The model's name is empty. Give a hub name or a folder.")
    text = read_corpus(paths)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        from memplane.engine.on_demand.training.run import DEFAULT_SHARE, Sizes, train

        with explaining_errors():
            trained = train(
                ModelConfig(name=model).name, text, out, Sizes.default(**sizes), share or DEFAULT_SHARE, progress
            )
    except KeyboardInterrupt:
        raise CommandError("Stopped. Give the same command to resume.") from None
    except OSError as error:
        raise CommandError(f"Training stopped: {error}. Mend that, and give the same command to resume.") from None
    metadata = trained.metadata
    print(
        f"On {trained.num_held_out:,} held-out steps, full attention gains {trained.mean_gain:.3f} nats a token over a "
        f"window of {metadata.window}.\nA random gate keeps as much of that as its share of full steps. This head:\n"
    )
    print_table(
        ("Threshold", "Full steps", "Gain kept", ""),
        [
            (f"{threshold:.4f}", f"{share:.0%}", f"{kept:.0%}", "its default" * (threshold == metadata.threshold))
            for threshold, share, kept in trained.points
        ],
    )
    print(printable(f"Wrote {out}, for {metadata.model}. Name it under that model's `on_demand_attention`."))


def read_corpus(paths: list[Path]) -> str:
    parts = []
    size = 0
    for path in paths:
        for file in files_under(path, _SUFFIXES)[0] if path.is_dir() else [path]:
            try:
                parts.append((read_document(file) if file.suffix.lower() == ".pdf" else read_text(file)).strip())
            except BenchmarkError as error:
                raise CommandError(str(error)) from None
            if (size := size + len(parts[-1])) > MAX_TEXT_BYTES:
                raise CommandError(f"The text has more than {MAX_TEXT_BYTES:,} characters. Give a part of it.")
    if not size:
        raise CommandError(f"No text was found. Give text files, or folders with files of these kinds: {_SUFFIXES}.")
    return "\n\n".join(filter(None, parts))
