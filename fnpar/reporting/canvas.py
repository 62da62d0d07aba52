"""Matplotlib's pictures, fitted into the page."""

from __future__ import annotations

import base64
import functools
import io
import re
import xml.etree.ElementTree as ET
from collections.abc import Callable, Sequence

import numpy as np
from markupsafe import Markup
from matplotlib import colormaps, colors, image
from matplotlib.figure import Figure

from fnpar.reporting.plots import Pen, Plot

_BOX = 1000
_STRETCHED = {"viewBox": f"0 0 {_BOX} {_BOX}", "preserveAspectRatio": "none"}

# A label is drawn as a dot at its tick. The style sheet gives it its size and its offset.
STYLE = {"font.size": 1, "xtick.major.pad": -3.5, "ytick.major.pad": -3.5, "axes.titley": 1}


class Canvas:
    """Draws a page's charts in turn on one figure, since making a figure takes longest.

    `shapes` has, by id, the outlines of the markers that the charts so far refer to.
    """

    def __init__(self) -> None:
        self._figure = Figure((_BOX / 72, _BOX / 72), frameon=False)
        self._axes = self._figure.add_axes((0, 0, 1, 1), facecolor="none", autoscale_on=False)
        self._axes.xaxis.set_label_coords(0.5, 0)
        self._axes.yaxis.set_label_coords(0, 0.5)
        self.shapes: dict[str, str] = {}
        self.swatch = functools.cache(self._swatch)

    def draw(self, draw: Callable[[Plot], None]) -> Markup:
        """The content of an `<svg>` of any size, for what `draw` puts on a plot."""
        for artist in [*self._axes.lines, *self._axes.patches]:
            artist.remove()
        self._axes.set(xscale="linear", yscale="linear", xlim=(0, 1), ylim=(0, 1), yticks=[])
        self._axes.set_axis_on()
        draw(plot := Plot(self._axes))
        self._figure.savefig(file := io.StringIO(), format="svg")
        picture, root = ET.Element("g"), ET.fromstring(file.getvalue())
        for shape in root.iterfind(".//{*}defs/{*}path"):
            self.shapes[shape.attrib["id"]] = _rounded(shape.attrib["d"], 1)
            shape.clear()
        for part in root.iterfind("{*}g/{*}g/{*}g"):
            _fit(part, picture, *plot.names.get(part.attrib["id"], ("", [])))
        return Markup(ET.tostring(picture, encoding="unicode"))

    def _swatch(self, colour: int, dashed: bool) -> Markup:
        def sample(plot: Plot) -> None:
            plot.axes.set_axis_off()
            plot.line(Pen("", colour, dashed=dashed), [0, 0.5, 1], [0.5] * 3, {1: ""})

        return self.draw(sample)


def heat_map(cells: np.ndarray, low: float) -> str:
    """A `data:` address of an image of the cells, shaded logarithmically from `low` to 1."""
    shades = colors.LogNorm(low, 1)(np.clip(cells, low, 1).ravel()).reshape(cells.shape)
    # PDF viewers smooth an image, which would blend rows that are one pixel high.
    pixels = colormaps["viridis"](shades, bytes=True).repeat(5, axis=0)
    image.imsave(file := io.BytesIO(), pixels, format="png")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def _fit(part: ET.Element, picture: ET.Element, label: str, tips: Sequence[str]) -> None:
    """Copies an axis or an artist so that it takes any width while its text keeps its size.

    Paths go into a box that stretches. Markers and labels are placed in percent.
    """
    group = ET.SubElement(picture, "g", {"data-line": label} if label else {})
    if label:
        ET.SubElement(group, "title").text = label
    for path in part.iterfind(".//{*}path[@d]"):
        box = ET.SubElement(group, "svg", _STRETCHED)
        ET.SubElement(box, "path", _style(path), d=_rounded(path.attrib["d"], 0))
    for index, use in enumerate(part.iterfind(".//{*}use")):
        href = use.attrib["{http://www.w3.org/1999/xlink}href"]
        marker = ET.SubElement(group, "use", _style(use) | _place(use), href=href)
        if label:
            ET.SubElement(marker, "title").text = tips[index]
    for text in part.iterfind(".//{*}text"):
        anchor = {"text-anchor": _style(text)["text-anchor"]}
        ET.SubElement(group, "text", anchor | _place(text)).text = text.text


def _style(element: ET.Element) -> dict[str, str]:
    """As attributes, since the page's security policy forbids inline styles."""
    return dict(re.findall(r"([\w-]+): ([^;]+)", element.get("style", "")))


def _place(element: ET.Element) -> dict[str, str]:
    return {axis: f"{float(element.attrib[axis]) / _BOX:.1%}" for axis in "xy"}


def _rounded(path: str, digits: int) -> str:
    words = (word if word.isalpha() else f"{float(word):.{digits}f}" for word in path.split())
    return " ".join(words).replace(" L ", " ")
