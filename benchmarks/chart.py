"""The README's chart: what each client of the `throttling` suite lost, and how long it took, as SVG."""

import statistics
from html import escape
from pathlib import Path

from .harness import Outcomes

# Each panel's figure, its title, and its left edge.
PANELS = (("lost", "Calls lost", 210), ("refused", "Calls refused", 390), ("seconds", "Seconds", 570))
WIDTH, LONGEST_BAR, TOP, LINE = 770, 120, 30, 20
OURS, THEIRS = "#2a6fb0", "#999"


def draw(outcomes: Outcomes, path: Path) -> None:
    """Each bar is the median of the rounds, and each panel has one scale."""
    every = [figures for clients in outcomes.values() for figures in clients.values()]
    largest = {name: max(1, *(statistics.median(each[name]) for each in every)) for name, _, _ in PANELS}
    parts = [f'<text x="{x}" y="22" font-weight="bold">{title}</text>' for _, title, x in PANELS]
    y = TOP
    for service, clients in outcomes.items():
        y += LINE
        parts.append(f'<text x="12" y="{y}" font-weight="bold">{escape(service)}</text>')
        for client, figures in clients.items():
            colour = OURS if client == "priosched" else THEIRS
            y += LINE
            parts.append(f'<text x="24" y="{y}">{escape(client)}</text>')
            for name, _, x in PANELS:
                value = statistics.median(figures[name])
                width = LONGEST_BAR * value / largest[name]
                label = f"{value:.1f}" if name == "seconds" else f"{value:,.0f}"
                if name == "seconds" and any(figures.get("unfinished", ())):
                    label = "unfinished"
                parts += [
                    f'<rect x="{x}" y="{y - 12}" width="{width:.1f}" height="15" fill="{colour}"/>',
                    f'<text x="{x + width + 5:.1f}" y="{y}">{label}</text>',
                ]
        y += LINE // 2
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{y + 4}" font-family="sans-serif" '
        'font-size="13" fill="#222">\n<rect width="100%" height="100%" fill="#fff"/>'
    )
    path.write_text("\n".join([head, *parts, "</svg>\n"]))
