"""Draw PSNR against seconds from training.py's results, with the peers as points. Needs matplotlib.

python -m benchmarks.plot OUTPUT/results.jsonl docs/performance.png
"""

import argparse
import importlib
import json
from pathlib import Path

from benchmarks.peers import PEERS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("picture", type=Path)
    args = parser.parse_args()
    runs = [json.loads(line) for line in args.results.read_text().splitlines()]
    pyplot = importlib.import_module("matplotlib.pyplot")
    figure, panels = pyplot.subplots(1, len(PEERS), figsize=(10, 3.8), layout="constrained")
    for panel, (scene, peers) in zip(panels, PEERS.items(), strict=True):
        ours = [run for run in runs if run["scene"] == scene]
        groups = [
            ("Splatwright", "tab:orange", ours),
            ("others", "tab:gray", [peer._asdict() for peer in peers]),
        ]
        for label, color, points in groups:
            seconds, scores = ([point[key] for point in points] for key in ("seconds", "psnr"))
            panel.scatter(seconds, scores, color=color, label=label)
            for point, *place in zip(points, seconds, scores, strict=True):
                name = f"{point['trainer'].removeprefix('Splatwright ')}\n{point['steps']:,} steps"
                style = {"textcoords": "offset points", "ha": "center", "fontsize": 7}
                panel.annotate(name, place, (0, 6), **style)
        panel.set(title=scene, xscale="log", xlabel="seconds of training on an H100")
        panel.xaxis.set_major_formatter("{x:g}")
        panel.margins(0.12, 0.2)
        panel.grid(alpha=0.3)
    panels[0].set_ylabel("PSNR of the test views, dB")
    panels[0].legend(loc="lower right")
    figure.savefig(args.picture, dpi=110)


if __name__ == "__main__":
    main()
