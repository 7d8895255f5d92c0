"""The README's chart: the headline ratios of one run, as SVG."""

import statistics
from pathlib import Path

from .harness import Row

# Each row's label, and whether less is better.
HEADLINES = {
    "no-op tasks, submit": ("No-op tasks a second", False),
    "memory per waiting task, submit": ("Waiting tasks per megabyte", True),
    "round trips, submit": ("Submit-and-wait round trips", False),
    "requests, keep-alive": ("Requests a second, keep-alive", False),
    "requests, new TLS connections": ("Requests a second, new TLS", False),
    "durable no-op jobs": ("Durable no-op jobs a second", False),
}
LEFT, SPAN, TOP, STEP = 230, 400, 40, 40


def draw(rows: list[Row], path: Path) -> None:
    bars = []
    for row in rows:
        if row.work in HEADLINES:
            label, inverse = HEADLINES[row.work]
            bars.append((label, row.peer, [1 / ratio if inverse else ratio for ratio in row.ratios]))
    unit, height = SPAN / max((max(ratios) for _, _, ratios in bars), default=1), TOP + STEP * len(bars) + 24
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="700" height="{height}" '
        'font-family="sans-serif" font-size="13" fill="#222">',
        '<rect width="100%" height="100%" fill="#fff"/>',
        '<text x="12" y="22" font-weight="bold">As a multiple of the peer: median and range</text>',
    ]
    for n, (label, peer, ratios) in enumerate(bars):
        y, median = TOP + n * STEP, statistics.median(ratios)
        low, high = (LEFT + ratio * unit for ratio in (min(ratios), max(ratios)))
        parts += [
            f'<text x="12" y="{y + 12}">{label}</text>',
            f'<text x="12" y="{y + 26}" font-size="11" fill="#666">against {peer}</text>',
            f'<rect x="{LEFT}" y="{y + 2}" width="{median * unit:.1f}" height="22" fill="#5b9bd5"/>',
            f'<path d="M{low:.1f} {y + 13}H{high:.1f}" stroke="#222" stroke-width="2"/>',
            f'<text x="{high + 8:.1f}" y="{y + 18}">{median:.1f}x</text>',
        ]
    parts += [
        f'<path d="M{LEFT + unit:.1f} {TOP - 4}V{height - 24}" stroke="#222" stroke-dasharray="3"/>',
        f'<text x="{LEFT + unit:.1f}" y="{height - 10}" font-size="11" text-anchor="middle">the peer</text>',
    ]
    path.write_text("\n".join([*parts, "</svg>\n"]))
