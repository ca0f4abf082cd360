"""Finds fonts for the letters that matplotlib's own lacks, such as Chinese ones."""

from contextlib import suppress
from functools import cache

from matplotlib import font_manager
from matplotlib.figure import Figure
from matplotlib.text import Text


def _has(path: str, letter: str) -> bool:
    with suppress(OSError, RuntimeError):  # the list of fonts is cached, and one may have gone
        return font_manager.get_font(path).get_char_index(ord(letter)) != 0
    return False


@cache
def _family_with(letter: str) -> str | None:
    """Matplotlib's Last Resort font claims every letter, and draws boxes."""
    fonts = (x for x in font_manager.fontManager.ttflist if not x.name.startswith("Last Resort"))
    return next((font.name for font in fonts if _has(font.fname, letter)), None)


def with_every_letter(figure: Figure) -> Figure:
    """A letter that no installed font has is written as its code, so that names stay apart."""
    for text in figure.findobj(Text):
        own = font_manager.findfont(text.get_fontproperties())
        lacking = [x for x in text.get_text() if not x.isascii() and not _has(own, x)]
        if families := {letter: _family_with(letter) for letter in lacking}:
            codes = {ord(x): f"[U+{ord(x):04X}]" for x, found in families.items() if not found}
            text.set_text(text.get_text().translate(codes))
            found = dict.fromkeys(filter(None, families.values()))
            text.set_fontfamily([*text.get_fontfamily(), *found])
    return figure
