"""Draws docs/speed.svg: a bar for each ratio of kbit's speed to a peer's, with its range."""

from collections.abc import Mapping, Sequence
from html import escape

LEFT, WIDTH, HEIGHT = 470, 380, 26


def chart(rows: Sequence[Mapping[str, str]]) -> str:
    ranges = [[float(end) for end in row["Range"].split(" to ")] for row in rows]
    unit = WIDTH / max([1.0, *(most for _, most in ranges)])
    bottom = HEIGHT * (len(rows) + 1)
    parts = ['<rect width="100%" height="100%" fill="white"/>']
    for number, (row, ends) in enumerate(zip(rows, ranges, strict=True), 1):
        label = escape(f"{row['Model']}: {row['Task']} ({row['Peer']})")
        length = unit * float(row["Ratio"][:-1])
        least, most = (LEFT + unit * end for end in ends)
        y = HEIGHT * number
        parts += [
            f'<text x="{LEFT - 8}" y="{y + 14}" text-anchor="end">{label}</text>',
            f'<rect x="{LEFT}" y="{y}" width="{length:.0f}" height="19" fill="#6fa8dc"/>',
            f'<path d="M{least:.0f} {y + 10}H{most:.0f}" stroke="black"/>',
            f'<text x="{most + 6:.0f}" y="{y + 14}">{row["Ratio"]}</text>',
        ]
    parts += [
        f'<path d="M{LEFT + unit:.0f} 20V{bottom}" stroke="black" stroke-dasharray="3"/>',
        f'<text x="{LEFT + unit:.0f}" y="15" text-anchor="middle">the peer\'s speed</text>',
    ]
    size = f'width="{LEFT + WIDTH + 60}" height="{bottom + 8}"'
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    )
    return "\n".join([opening, *parts, "</svg>\n"])
