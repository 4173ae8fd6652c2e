"""Which rows of a sheet its floating pictures belong to."""

from collections import defaultdict

from ascend_recipes.data.files.tables.marks import Place
from ascend_recipes.data.files.workbooks.drawings import SheetDrawing
from ascend_recipes.data.files.workbooks.grid import Grid

_NOTICEABLY, _MOSTLY = 0.2, 0.5  # of a row's height


def mark(grid: Grid, drawings: list[SheetDrawing]) -> None:
    """Mark the drawings in the grid. They come in the sheet's order, in which a later one lies on top."""
    grid.marks.drawings += sorted(one.place for one in drawings if not one.is_a_picture)
    by_cell = defaultdict[Place, list[SheetDrawing]](list)
    for picture in (one for one in drawings if one.is_a_picture):
        still_seen = [one for one in by_cell[picture.place] if not picture.hides(one)]
        grid.marks.covered += [picture.place] * (len(by_cell[picture.place]) - len(still_seen))
        by_cell[picture.place] = [*still_seen, picture]
    # Pictures that share a cell are read from left to right, or else from the top down.
    pictures = [one for in_a_cell in by_cell.values() for one in in_a_cell]
    pictures.sort(key=lambda one: (one.place, round(4 * one.across[0]), one.down[0]))
    for picture in pictures:
        grid.add_picture(picture.place, picture.files)

    # Where pictures cover each other's rows, they are just too tall, and none is meant for several rows.
    spans = [(row, one.place) for one in pictures for row in _other_rows_under(one, _MOSTLY)]
    if not any(Place(row, place.column) in by_cell for row, place in spans):
        for row, place in spans:
            grid.marks.spanning.setdefault(row, []).append(place)
    grid.marks.overlapping |= {row: one.place for one in pictures for row in _other_rows_under(one, _NOTICEABLY)}


def _other_rows_under(picture: SheetDrawing, share: float) -> list[int]:
    """Return the rows, but for its own, of which a picture covers more than that share."""
    top, bottom = picture.down
    rows = range(int(top) + 1, int(bottom) + 2)
    return [row for row in rows if row != picture.place.row and min(bottom, row) - max(top, row - 1) > share]
