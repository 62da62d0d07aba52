"""Matplotlib's pictures, fitted into the page."""

from __future__ import annotations

import base64
import functools
import io
import re
import xml.etree.ElementTree as ET
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from markupsafe import Markup
from matplotlib import colormaps, colors, image
from matplotlib.axis import Axis
from matplotlib.figure import Figure

from fnpar.reporting.plots import Pen, Plot

_BOX = 1000
_STRETCHED = {"viewBox": f"0 0 {_BOX} {_BOX}", "preserveAspectRatio": "none"}


class Picture(NamedTuple):
    """A chart's marks as SVG, and its labels by their places along each axis."""

    marks: Markup
    xticks: dict[float, str]
    yticks: dict[float, str]
    xlabel: str


class Canvas:
    """Draws a page's charts in turn on one figure, since making a figure takes longest.

    `shapes` has, by id, the outlines of the markers that the charts so far refer to.
    """

    def __init__(self) -> None:
        self._figure = Figure((_BOX / 72, _BOX / 72), frameon=False)
        self._axes = self._figure.add_axes((0, 0, 1, 1), autoscale_on=False)
        self._axes.set_axis_off()  # Drawing the ticks would take most of the time.
        self.shapes: dict[str, str] = {}
        self.swatch = functools.cache(self._swatch)

    def draw(self, draw: Callable[[Plot], object]) -> Picture:
        """What `draw` puts on a plot, for an `<svg>` of any size."""
        axes = self._axes
        for artist in [*axes.lines, *axes.patches]:
            artist.remove()
        draw(plot := Plot(axes))
        self._figure.savefig(file := io.StringIO(), format="svg")
        picture, root = ET.Element("g"), ET.fromstring(file.getvalue())
        for shape in root.iterfind(".//{*}defs/{*}path"):
            self.shapes[shape.attrib["id"]] = _rounded(shape.attrib["d"], 1)
            shape.clear()
        for part in root.iterfind("{*}g/{*}g/{*}g"):
            _fit(part, picture, *plot.names[part.attrib["id"]])
        marks = Markup(ET.tostring(picture, encoding="unicode"))
        return Picture(marks, _ticks(axes.xaxis), _ticks(axes.yaxis), axes.get_xlabel())

    def _swatch(self, colour: int, dashed: bool) -> Markup:
        self._axes.set(xscale="linear", yscale="linear", xlim=(0, 1), ylim=(0, 1))
        pen = Pen("", colour, dashed=dashed)
        return self.draw(lambda plot: plot.line(pen, [0, 0.5, 1], [0.5] * 3, {1: ""})).marks


def heat_map(cells: np.ndarray, low: float) -> str:
    """A `data:` address of an image of the cells, shaded logarithmically from `low` to 1."""
    shades = colors.LogNorm(low, 1)(np.clip(cells, low, 1).ravel()).reshape(cells.shape)
    # PDF viewers smooth an image, which would blend rows that are one pixel high.
    pixels = colormaps["viridis"](shades, bytes=True).repeat(5, axis=0)
    image.imsave(file := io.BytesIO(), pixels, format="png")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def _fit(part: ET.Element, picture: ET.Element, label: str, tips: Sequence[str]) -> None:
    """Copies an artist so that it takes any width while its markers keep their size.

    Paths go into a box that stretches. Markers are placed in percent.
    """
    group = ET.SubElement(picture, "g", {"data-line": label} if label else {})
    if label:
        ET.SubElement(group, "title").text = label
    for path in part.iterfind(".//{*}path[@d]"):
        box = ET.SubElement(group, "svg", _STRETCHED)
        ET.SubElement(box, "path", _style(path), d=_rounded(path.attrib["d"], 0))
    for index, use in enumerate(part.iterfind(".//{*}use")):
        href = use.attrib["{http://www.w3.org/1999/xlink}href"]
        place = {axis: f"{float(use.attrib[axis]) / _BOX:.1%}" for axis in "xy"}
        marker = ET.SubElement(group, "use", _style(use) | place, href=href)
        if label:
            ET.SubElement(marker, "title").text = tips[index]


def _style(element: ET.Element) -> dict[str, str]:
    """As attributes, since the page's security policy forbids inline styles."""
    return dict(re.findall(r"([\w-]+): ([^;]+)", element.get("style", "")))


def _ticks(axis: Axis) -> dict[float, str]:
    """The labels that are in view, by their places from 0 to 1."""
    values, spell = axis.get_majorticklocs(), axis.get_major_formatter()
    low, high, *places = axis.get_transform().transform([*axis.get_view_interval(), *values])
    shares = (round((place - low) / (high - low), 3) + 0.0 for place in places)
    return {share: spell(x) for share, x in zip(shares, values, strict=True) if 0 <= share <= 1}


def _rounded(path: str, digits: int) -> str:
    words = (word if word.isalpha() else f"{float(word):.{digits}f}" for word in path.split())
    return " ".join(words).replace(" L ", " ")
