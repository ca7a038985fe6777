"""Pictures as plain data. The page's template turns them into SVG, and escapes their text."""

from dataclasses import dataclass, field

COLOURS = 12  # the page's style has this many


@dataclass(frozen=True)
class Shape:
    tag: str
    attributes: dict[str, float | str]
    text: str = ""
    tip: str = ""


@dataclass
class Picture:
    caption: str
    width: float
    height: float
    shapes: list[Shape] = field(default_factory=list)

    def box(self, x: float, y: float, width: float, height: float, colour: int | None, tip: str = "") -> None:
        style = "empty" if colour is None else f"c{colour % COLOURS}"
        self._add("rect", {"x": x, "y": y, "width": width, "height": height, "class": style}, tip=tip)

    def label(self, x: float, y: float, text: object, style: str = "") -> None:
        self._add("text", {"x": x, "y": y, "class": style}, str(text))

    def line(self, x1: float, y1: float, x2: float, y2: float, style: str = "") -> None:
        self._add("line", {"x1": x1, "y1": y1, "x2": x2, "y2": y2, "class": style})

    def dot(self, x: float, y: float, tip: str) -> None:
        self._add("circle", {"cx": x, "cy": y, "r": 6}, tip=tip)

    def _add(self, tag: str, attributes: dict[str, float | str], text: str = "", tip: str = "") -> None:
        short = {key: round(value, 1) if isinstance(value, float) else value for key, value in attributes.items()}
        self.shapes.append(Shape(tag, short, text, tip))


def clipped(text: object, most: int) -> str:
    return str(text) if len(str(text)) <= most else str(text)[: max(most - 1, 0)] + "…"
