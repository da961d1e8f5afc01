"""The charts in the docs."""

from matplotlib.figure import Figure

OURS, BEHIND = "#2a6fbb", "#c8553d"


def speedups(ratios, hardware, path):
    figure = Figure(figsize=(9, 0.3 * len(ratios) + 1.2), layout="constrained")
    axes = figure.subplots()
    labels, values = zip(*ratios[::-1], strict=True)
    colours = [OURS if value >= 1 else BEHIND for value in values]
    axes.barh(labels, [value - 1 for value in values], left=1, color=colours)
    for row, value in enumerate(values):
        axes.annotate(
            f"{value:,.{2 if value < 10 else 0}f}x",
            (max(value, 1), row),
            (4, 0),
            textcoords="offset points",
            va="center",
        )
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlim=(0.3, 12 * max(values)), xlabel=f"times as fast as the rival ({hardware})")
    figure.savefig(path, dpi=100)


def error_against_time(result, hardware, path):
    figure = Figure(figsize=(10, 4.2), layout="constrained")
    ours = {float(who.removeprefix("rtol=")): own for who, own in result.items() if who.startswith("rtol")}
    ours = dict(sorted({**ours, 1e-5: result["gpukde"]}.items()))
    panels = {"peak_error": "worst error ÷ peak", "relative_error": "worst relative error, down to 1e-30 of the peak"}
    for axes, (key, label) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        places = [(1e3 * own["seconds"], own[key]) for own in ours.values()]
        axes.loglog(*zip(*places, strict=True), "o-", color=OURS, label="gpukde, rtol from 1e-1 to 1e-11")
        for who, marker in (("KDEpy", "s"), ("KDExpress", "^")):
            if who in result:
                axes.loglog(1e3 * result[who]["seconds"], result[who][key], marker, color=BEHIND, label=who)
        axes.set(xlabel="milliseconds", ylabel=label)
    axes.legend(loc="center right")
    figure.suptitle(f"A million clustered points on 512 x 512 nodes ({hardware})")
    figure.savefig(path, dpi=100)
