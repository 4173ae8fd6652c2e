"""Conversations about pictures, with rows of text among them."""

from ascend_recipes.data.kinds.answers import AnswerRows
from ascend_recipes.data.schemas.picture_rows import PictureCleaner, PictureColumns


class PictureRows(AnswerRows):
    name = "pictures"
    description = "read the rows' pictures too"
    recipe = "qwen3-vl-4b-lora"
    columns = PictureColumns
    cleaner = PictureCleaner
    has_pictures = True


PICTURES = PictureRows()
