"""An evaluation for people: `report.html`."""

import base64
from pathlib import Path
from typing import Any

import jinja2

from ascend_recipes.base import private
from ascend_recipes.base.console import printable, some
from ascend_recipes.base.score_names import shown
from ascend_recipes.data.pictures import in_messages
from ascend_recipes.runs.results.finished_run import FinishedRun

from _evaluating import preferences
from _evaluating.entries import ReportEntry
from _evaluating.judge import LOSS
from _evaluating.summary import Summary
from _evaluating.wording import Words

_ON_THE_PAGE = 200  # answers
_MIX_UPS = 10
_THUMBNAILS, _THUMBNAIL_SIDE = 4, 480  # for each answer, and in pixels
_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True, trim_blocks=True, lstrip_blocks=True
)


def write(path: Path, run: FinishedRun, summary: Summary, entries: list[ReportEntry], words: Words) -> None:
    """Write the page. Wrong answers come first, and then those that changed most for the worse."""
    scores = summary.in_words(words)

    def rank(entry: ReportEntry) -> tuple[bool, float, float]:
        tuning = entry.gain("before", "after", scores["judged_by"])
        serving = entry.gain("after", "endpoint", scores["judged_by"])
        fall_in_loss = entry.losses.get("before", 0) - entry.losses.get("after", 0)
        return not _is_wrong(entry), min(tuning, serving) if serving < 0 else tuning, fall_in_loss

    pictures = [path for path in (run.folder / "loss.png", run.folder / "rewards.png") if path.is_file()]
    pictures = pictures[-1:] if run.kind.model_answers else pictures  # its loss says nothing
    page = _TEMPLATES.get_template("report.html.jinja").render(
        words=words,
        name=run.name,
        base=Path(run.base).name,
        data=some(dict.fromkeys(Path(entry.origin["file"]).name for entry in entries)),
        scores=scores,
        models=summary.models,
        shown=shown,
        mix_ups=_mix_ups(scores["confusion"]) if scores["confusion"] else [],
        curves={path.stem: base64.b64encode(path.read_bytes()).decode() for path in pictures},
        on_preferences=preferences.sentences(scores, words),
        entries=sorted(entries, key=rank)[:_ON_THE_PAGE],
        total=len(entries),
        thumbnails=_thumbnails,
        is_wrong=_is_wrong,
        wrong=sum(map(_is_wrong, entries)),
        file_name=lambda name: Path(name).name,
    )
    with private.open_for_writing(path) as out:
        out.write(printable(page.replace("\r\n", "\n")))


def _thumbnails(entry: ReportEntry) -> list[str]:
    """Return small copies of an entry's last pictures, as addresses that hold them."""
    images = [in_messages.as_shown(picture) for picture in entry.pictures[-_THUMBNAILS:]]
    for image in images:
        image.thumbnail((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
    return [in_messages.as_an_address(image, "JPEG") for image in images]


def _is_wrong(entry: ReportEntry) -> bool:
    return entry.judged == LOSS or entry.is_right("after") is False or entry.is_right("endpoint") is False


def _mix_ups(confusion: dict[str, Any]) -> list[tuple[int, str, str | None]]:
    """Return the commonest mistakes: how often, the expected label, and the predicted one or None."""
    labels = confusion["labels"]
    found = [
        (times, expected, predicted)
        for expected, counts in zip(labels, confusion["counts"], strict=True)
        for predicted, times in zip([*labels, None], counts, strict=True)
        if times and predicted != expected
    ]
    return sorted(found, key=lambda mix_up: -mix_up[0])[:_MIX_UPS]
