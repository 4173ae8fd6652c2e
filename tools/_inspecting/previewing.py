"""What `preview.py` prints and saves."""

import json
import os
import random
import shutil
import sys
from argparse import Namespace
from collections import Counter
from itertools import groupby, islice
from pathlib import Path

import numpy as np
from transformers import PreTrainedTokenizerBase

from ascend_recipes.answers.judging.ranking import Ranking
from ascend_recipes.base import private
from ascend_recipes.base.commands import quoted, recipe
from ascend_recipes.base.console import UserError, count, printable, say
from ascend_recipes.base.fetching import model_files
from ascend_recipes.base.parser import pick
from ascend_recipes.data import reading
from ascend_recipes.data.batches.packing import IGNORE, Sample, Sequence, Side
from ascend_recipes.data.batches.tree import Tree
from ascend_recipes.data.files import sources
from ascend_recipes.data.kinds.answers import ANSWERS
from ascend_recipes.data.kinds.pictures import PICTURES
from ascend_recipes.data.pictures import copies, decoding, formats, in_messages, store
from ascend_recipes.data.pictures.formats import PictureFormat
from ascend_recipes.data.pictures.store import Stored
from ascend_recipes.data.read_options import ReadOptions
from ascend_recipes.data.reading import Entry
from ascend_recipes.data.samples import label_doubts, lengths
from ascend_recipes.data.samples.run_data import usable
from ascend_recipes.data.samples.samples import Samples
from common.tokenization.encoder import Tokenization

_STEPS_SAMPLED = 200
_LABELS_SHOWN = 100
_FEW_HELD_OUT = 30  # rows
_AS_SEEN = "as_seen"  # the folder of the shown pictures, beside the tokens
_LONGEST_STRETCH = 1_200  # characters shown of one trained or untrained stretch


def preview(options: Namespace) -> None:
    """Read and tokenise the data, save it if asked, and print what would be trained."""
    sources.require_existing(options.data)
    if options.save and options.save.exists() and (options.save.is_file() or any(options.save.iterdir())):
        raise UserError(f"--save {options.save} is not empty. Name a new folder.")

    folder = model_files.fetch(options.model, weights=False, hub=options.hub)
    tokenizer = formats.attach(model_files.load_tokenizer(folder), _picture_format(folder, options))
    length = lengths.up_to(lengths.limit_of(folder), options.kind) if options.max_length == lengths.AUTO else {}
    read_options = pick(ReadOptions, options, **length)
    samples, rejected = usable(options.data, read_options, Tokenization(tokenizer))
    if options.save:
        _save(samples, rejected, options.save)
    if options.json:
        _print_json(samples)
        return
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]  # a GBK console has no emoji
    _print_samples(samples, options.samples, tokenizer)
    _print_histogram(samples.column("length"))
    if not samples.kind.model_answers:  # or they are yet to be written
        _print_savings(samples, options.step_size)
    if field := samples.kind.ranking_field:
        _print_answer_lengths(samples.targets_split_by(field))
    _print_labels_and_split(samples, options.eval_fraction)
    if hint := samples.kind.hint(samples.source.notes(), [entry.reason for entry in rejected]):
        say(hint)
    say(f"\nTo train on it: {recipe(samples.kind.recipe, *_flags_to_train_with(options))}")


def _picture_format(folder: str, options: Namespace) -> PictureFormat | None:
    """Return how the model takes pictures, if the rows are read with them. A model for pictures implies --pictures."""
    if options.kind is ANSWERS and formats.is_only_with_a_tower(folder):
        options.kind = PICTURES
    if not options.kind.has_pictures:
        return None
    is_named = options.max_image_tokens != lengths.AUTO
    return PictureFormat.of_a_model(folder, options.max_image_tokens if is_named else formats.USUAL_TOKENS)


def _flags_to_train_with(options: Namespace) -> list[str]:
    """Return the flags with which a recipe reads the data as it was just shown."""
    words = ["--data", *map(quoted, [options.save] if options.save else options.data)]
    columns = ",".join(f"{part}={name}" for part, name in (options.columns or {}).items())
    given = {"--columns": columns, "--encoding": options.encoding, "--system": options.system}
    typed = [word.partition("=")[0] for word in sys.argv]
    for flag in ("--model", "--max_length", "--max_bad_fraction", "--eval_fraction", "--hub", "--max_image_tokens"):
        given[flag] = getattr(options, flag[2:]) if flag in typed else None
    if options.image_dir and not options.save:
        words += ["--image_dir", *map(quoted, options.image_dir)]
    given["--tools"] = "FILE" if options.tools else None
    return words + [f"{flag} {quoted(value)}" for flag, value in given.items() if value not in (None, "")]


def _save(samples: Samples, rejected: list[Entry], folder: Path) -> None:
    """Write a prepared folder, which --data accepts, with the list of skipped rows."""
    source = samples.source
    try:
        private.make_folder(folder)
        if rejected:
            reading.write_rejected(folder / "rejected.jsonl", rejected)
        pictures = source.folder / store.FOLDER
        copies.copy((path.name for path in pictures.glob("*")), pictures, folder / store.FOLDER)
        for name in (*source.manifest["shards"], sources.MANIFEST):
            shutil.copyfile(source.folder / name, folder / name)
    except OSError as error:
        raise UserError(f"{folder} can't be written: {error.strerror}. Give --save another folder.") from None
    say(f"Saved. Train on it with --data {folder}")


def _print_json(samples: Samples) -> None:
    lines, stored = samples.column("line").tolist(), samples.stored()
    for index, sample in enumerate(samples):
        for number, sequence in enumerate(sample):
            fields = {"line": lines[index], "input_ids": _plain_ids(sequence, samples), "labels": list(sequence.labels)}
            fields |= {name: values[index][number] for name, values in stored.items()}
            print(json.dumps(fields))


def _plain_ids(sequence: Sequence, samples: Samples) -> list[int]:
    """Return a sequence's ids as the tokenizer gives them, with one for all tokens of pictures."""
    picture_format = samples.source.picture_format
    return [picture_format.placeholder if picture_format and one < 0 else one for one in sequence.input_ids]


def _print_samples(samples: Samples, wanted: int, tokenizer: PreTrainedTokenizerBase) -> None:
    """Print `wanted` samples from across the data, with their trained tokens marked."""
    colour = not os.environ.get("NO_COLOR") and (sys.stdout.isatty() or bool(os.environ.get("FORCE_COLOR")))
    # The brackets are ASCII, and are there with colour too, so that a copied or logged preview still tells.
    before, after = ("\033[32m[[", "]]\033[0m") if colour else ("[[", "]]")
    if wanted and samples.kind.model_answers:
        print(f"\nThe model writes its own answer in place of what is {before}marked like this{after}.")
    elif wanted:
        print(f"\nTrained tokens are {before}marked like this{after}. The model only reads the rest.")
    evenly_spaced = np.linspace(0, len(samples) - 1, min(wanted, len(samples)), dtype=int)
    for index in np.unique(evenly_spaced):
        entry, sample = next(samples.source.entries(samples.lines[[index]])), samples[index]
        for number, sequence in enumerate(sample, 1):
            part = f", sequence {number} of {len(sample)}" if len(sample) > 1 else ""
            place = printable(f"{entry.file}:{entry.line}{part}{_side_of(sequence, sample)}")
            print(f"\n--- {place}: {len(sequence):,} tokens, {sequence.supervised:,} trained")
            stretches = _stretches(sequence, tokenizer)
            print("".join(before + text + after if trained else text for trained, text in stretches))
        for picture in in_messages.pictures_in(
            samples.source.located(json.loads(entry.record or "{}").get("messages", []))
        ):
            _print_picture(picture, samples.source.folder / _AS_SEEN)


def _print_picture(picture: Stored, folder: Path) -> None:
    """Save a picture as the model gets it, and print where that is."""
    path = folder / f"{picture['digest'][:12]}-{picture['page'] + 1}.png"
    sizes = "{} x {} pixels, which the model sees at {} x {}".format(*picture["size"], *picture["shown"])
    try:
        private.make_folder(folder)
        with private.open_for_writing(path, "wb") as out:
            out.write(decoding.encoded(in_messages.as_shown(picture)))
    except OSError:  # as in a prepared folder that is not ours
        print(f"A picture of {sizes}.")
    else:
        print(printable(f"A picture of {sizes}: {path}"))


def _side_of(sequence: Sequence, sample: Sample) -> str:
    if "side" not in sequence.extras:
        return ""
    is_a_pair = len({one.extras["side"] for one in sample}) > 1
    preferred, other = (", chosen", ", rejected") if is_a_pair else (", rated as good", ", rated as bad")
    return preferred if sequence.extras["side"] == Side.PREFERRED else other


def _print_answer_lengths(tokens: np.ndarray) -> None:
    """Print how far length alone tells the preferred answers, since a model readily learns that in place of quality."""
    if (longer := Ranking(tokens, tokens)).is_defined:
        preferred, others = (side[side > 0].mean() for side in tokens.T)
        print(
            f"\nThe preferred answers have {preferred:,.0f} tokens on average, and the others {others:,.0f}. Always "
            f"preferring the longer answer would be right {longer.accuracy():.0%} of the time."
        )


def _stretches(sequence: Sequence, tokenizer: PreTrainedTokenizerBase) -> list[tuple[bool, str]]:
    """Return each stretch of trained or untrained tokens as (whether it is trained, its text), cut if long."""
    stretches, half = [], _LONGEST_STRETCH // 2
    for trained, pairs in groupby(zip(sequence.input_ids, sequence.labels, strict=True), lambda p: p[1] != IGNORE):
        text = printable(_as_text([token for token, _ in pairs], tokenizer))
        if len(text) > _LONGEST_STRETCH + 100:
            text = f"{text[:half]} (... {len(text) - 2 * half:,} characters not shown ...) {text[-half:]}"
        stretches.append((trained, text))
    return stretches


def _as_text(ids: list[int], tokenizer: PreTrainedTokenizerBase) -> str:
    """Return the text of some ids, with only a count for the tokens of a picture."""
    runs = ((is_a_picture, list(run)) for is_a_picture, run in groupby(ids, lambda token: token < 0))
    return "".join(f"({len(run):,} tokens of a picture)" if of_one else tokenizer.decode(run) for of_one, run in runs)


def _print_histogram(tokens: np.ndarray) -> None:
    shortest, longest = int(tokens.min()), int(tokens.max())
    print(f"\nLengths in tokens: shortest {shortest:,}, median {np.median(tokens):,.0f}, longest {longest:,}")
    width = (longest - shortest) // 10 + 1
    counts = np.bincount((tokens - shortest) // width)
    for number, samples in enumerate(counts):
        low = shortest + number * width
        bar = "#" * -(-40 * samples // counts.max())  # rounded up, so that a single sample shows
        print(f"{low:>8,} - {min(low + width - 1, longest):<8,}{samples:>8,} {bar}")


def _print_labels_and_split(samples: Samples, eval_fraction: float | None) -> None:
    """Print how often each label occurs, if the answers are labels, and what speaks against the data or its split."""
    counts, heldout = samples.labels(), samples.hold_out(eval_fraction)[1]
    if not counts:
        if 0 < (rows := len(heldout.rows())) < _FEW_HELD_OUT:
            print(
                f"\nOnly {count(rows, 'row')} will be held out, which is too few to judge anything but a large change. "
                "Raise --eval_fraction, or give --eval_data."
            )
        return
    held = Counter(heldout.answers())
    print(f"\nThe answers are {len(counts):,} labels:\n{'Rows':>8}{'Held out':>10}")
    for label, rows in islice(counts.items(), _LABELS_SHOWN):
        print(printable(f"{rows:>8,}{held[label]:>10,}  {label}"))
    if len(counts) > _LABELS_SHOWN:
        print(f"{'':20}and {len(counts) - _LABELS_SHOWN:,} rarer ones")
    print(printable("\n".join(["", *label_doubts.find(counts, samples, heldout)])))


def _print_savings(samples: Samples, step_size: int) -> None:
    """Print the share of tokens that sharing prefixes saves, estimated from random steps."""
    drawn = random.Random(0).sample(range(len(samples)), min(len(samples), _STEPS_SAMPLED * step_size))
    alone = shared = 0
    for start in range(0, len(drawn), step_size):
        sequences = [sequence for index in drawn[start : start + step_size] for sequence in samples[index]]
        alone += sum(len(sequence) - 1 for sequence in sequences)
        shared += Tree(sequences).tokens
    print(
        f"\nSharing prefixes will save about {1 - shared / alone:.0%} of the tokens, with {step_size} samples a step."
    )
