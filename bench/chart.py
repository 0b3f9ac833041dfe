"""Draws docs/speed.svg from the first table of docs/performance.md."""

import re
from html import escape

from bench.common import ROOT

ROW = re.compile(r"^\| ([^|]+) \|.*\| ([\d.]+)× \(([\d.]+) to ([\d.]+)\) \|", re.M)  # noqa: RUF001
LEFT, UNIT, HEIGHT = 290, 120, 26


def chart(rows: list[tuple[str, ...]]) -> str:
    bottom = HEIGHT * (len(rows) + 1)
    parts = ['<rect width="100%" height="100%" fill="white"/>']
    for number, (name, *figures) in enumerate(rows, 1):
        ratio, least, most = (LEFT + UNIT * float(figure) for figure in figures)
        y = HEIGHT * number
        parts += [
            f'<text x="{LEFT - 8}" y="{y + 14}" text-anchor="end">{escape(name)}</text>',
            f'<rect x="{LEFT}" y="{y}" width="{ratio - LEFT:.0f}" height="19" fill="#6fa8dc"/>',
            f'<path d="M{least:.0f} {y + 10}H{most:.0f}" stroke="black"/>',
            f'<text x="{most + 6:.0f}" y="{y + 14}">{figures[0]}&#215;</text>',
        ]
    parts += [
        f'<path d="M{LEFT + UNIT} 20V{bottom}" stroke="black" stroke-dasharray="3"/>',
        f'<text x="{LEFT + UNIT}" y="15" text-anchor="middle">the peer</text>',
    ]
    size = f'width="{LEFT + 6 * UNIT}" height="{bottom + 8}"'
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    )
    return "\n".join([opening, *parts, "</svg>\n"])


def main() -> None:
    page = (ROOT / "docs/performance.md").read_text()
    table = page[page.index("\n|") :].partition("\n\n")[0]
    (ROOT / "docs/speed.svg").write_text(chart(ROW.findall(table)))


if __name__ == "__main__":
    main()
