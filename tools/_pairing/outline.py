"""The documents' headings as they were understood, in few lines, so that the user can see a misreading."""

from collections import Counter
from collections.abc import Iterable

from ascend_recipes.base.console import count

from _pairing.passages import Passage

_MOST_LINES = 30
_FEWEST_LINES = 6  # with fewer, the next level is shown too, as far as there is room
_WIDEST = 70  # letters of a heading


def of(passages: Iterable[Passage]) -> str:
    """Return the files and as many levels of their headings as fit, each with its number of passages."""
    sections = Counter[tuple[str, ...]]()
    for passage in passages:
        path = (passage.file, *passage.headings)
        sections.update(path[:depth] for depth in range(1, len(path) + 1))
    per_level = Counter(map(len, sections))
    depth, total = 1, per_level[1]
    while per_level[depth + 1] and (total < _FEWEST_LINES or total + per_level[depth + 1] <= _MOST_LINES):
        depth += 1
        total += per_level[depth]
    first_seen = {path: place for place, path in enumerate(sections)}
    shown = [path for path in sections if len(path) <= depth]
    shown.sort(key=lambda path: [first_seen[path[:end]] for end in range(1, len(path) + 1)])
    lines = [f"{'  ' * len(path)}{_title(path)} ({sections[path]:,})" for path in shown[:_MOST_LINES]]
    if len(sections) > len(lines):
        lines.append(f"  and {len(sections) - len(lines):,} more")
    if len(sections) == per_level[1]:
        lines.append("No headings were found, so the teacher must tell each passage's subject from its text.")
    passage_count = sum(times for path, times in sections.items() if len(path) == 1)
    return "\n".join([f"The outline, with {count(passage_count, 'passage')} in all:", *lines])


def _title(path: tuple[str, ...]) -> str:
    is_short = len(path) == 1 or len(path[-1]) <= _WIDEST
    return path[-1] if is_short else f"{path[-1][:_WIDEST]}..."
