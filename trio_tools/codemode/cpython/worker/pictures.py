"""Sends matplotlib's figures and PIL's images to the host, which attaches them to the result."""

import contextlib
import importlib
import io
import sys
from collections.abc import Callable, Collection, Iterator
from typing import Any

_LONGEST_SIDE = 2000  # no model looks closer, and the worst PNG of that size still fits a frame
_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA")


class Pictures:
    def __init__(self, send: Callable[[bytes], None]) -> None:
        self._send = send
        self._sent: set[int] = set()
        self._in_value: dict[int, tuple[object, str]] | None = None  # holding a picture keeps its id its own

    def install(self) -> None:
        """Take the place of a screen."""
        if pyplot := sys.modules.get("matplotlib.pyplot"):
            # A function, not a method: changing the backend sets an attribute on it.
            vars(pyplot)["show"] = lambda *args, **kwargs: self._show_figures()
            pyplot.Figure.show = lambda figure, *args, **kwargs: self._show(figure)
        if image := sys.modules.get("PIL.Image"):
            image.Image.show = lambda image, *args, **kwargs: self._show(image)

    def finish(self, warn: Callable[[None, str], None]) -> None:
        """Show the figures that are still open, as a notebook does after a cell."""
        try:
            self._show_figures()
        except Exception as error:
            warn(None, f"A figure could not be drawn: {type(error).__name__}: {error}")
        self._sent.clear()

    @contextlib.contextmanager
    def attaching(self) -> Iterator[None]:
        """Around the encoding of the program's value."""
        self._in_value = {}
        try:
            yield
        finally:
            self._in_value = None

    def convert(self, value: object) -> object:
        """In the value, a picture is attached and described. As an argument, it is the bytes of a PNG."""
        picture = _picture_of(value)
        if self._in_value is None:
            return NotImplemented if picture is None else _as_png(picture)
        if picture is None:
            return f"<{type(value).__name__}>" if _is_left_by_plotting(value) else NotImplemented
        if id(picture) not in self._in_value:
            self._in_value[id(picture)] = picture, self._attach(picture)
            if hasattr(picture, "savefig"):
                importlib.import_module("matplotlib.pyplot").close(picture)
        return self._in_value[id(picture)][1]

    def _show_figures(self) -> None:
        pyplot = sys.modules.get("matplotlib.pyplot")
        if pyplot is None:
            return
        figures = [pyplot.figure(number) for number in pyplot.get_fignums()]
        pyplot.close("all")
        for figure in figures:
            # `plt.figure(); df.plot()` leaves a blank one.
            if figure.get_children() != [figure.patch]:
                self._attach(figure)

    def _show(self, picture: Any) -> None:
        self._attach(picture)

    def _attach(self, picture: Any) -> str:
        png = _as_png(picture, _LONGEST_SIDE)
        if hash(png) not in self._sent:  # a program may show a figure and return it too
            self._sent.add(hash(png))
            self._send(png)
        return f"<image/png image, {len(png):,} bytes>"


def _picture_of(value: Any) -> Any:
    """Whatever belongs to a figure stands for it, since a program often ends in `df.plot()` or the like."""
    if (image := sys.modules.get("PIL.Image")) and isinstance(value, image.Image):
        return value
    if (artist := sys.modules.get("matplotlib.artist")) and isinstance(value, artist.Artist):
        return value.figure and value.figure.figure  # the first may be a subfigure
    if (objects := sys.modules.get("seaborn.objects")) and isinstance(value, objects.Plot):
        png, _ = value._repr_png_()
        return sys.modules["PIL.Image"].open(io.BytesIO(png))
    if type(value).__module__.startswith(("seaborn.", "sklearn.")):  # a grid, or a display
        return getattr(value, "figure", None) or getattr(value, "figure_", None)
    return None


def _is_left_by_plotting(value: object) -> bool:
    """Such as the value of `plt.colorbar()`, which must not fail a program that ends with it."""
    return type(value).__module__.startswith("matplotlib.") and not isinstance(value, Collection)


def _as_png(picture: Any, longest_side: int = sys.maxsize) -> bytes:
    png = io.BytesIO()
    if hasattr(picture, "savefig"):
        picture.savefig(png, format="png", dpi=picture.dpi, bbox_inches="tight")
        picture = sys.modules["PIL.Image"].open(png)
        if max(picture.size) <= longest_side:
            return png.getvalue()
    picture = picture.copy() if picture.mode in _PNG_MODES else picture.convert("RGB")
    picture.thumbnail((longest_side, longest_side))
    png = io.BytesIO()
    picture.save(png, format="PNG")
    return png.getvalue()
