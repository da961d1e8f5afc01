"""Writes one run's figures into docs/benchmarks.md. Run: python -m benchmarks.report RESULTS.json

A run replaces only the section of its own hardware: AVX-512, AVX2 or GPU.
"""

import importlib.util
import json
import re
import sys
from collections import defaultdict
from importlib import metadata
from pathlib import Path

from benchmarks import goals
from gpukde.backend.memory import describe_bytes

DOCS = Path(__file__).parents[1] / "docs"


def duration(seconds):
    for unit, size in (("s", 1), ("ms", 1e-3), ("µs", 1e-6)):
        if seconds >= size:
            return f"{seconds / size:.3g} {unit}"
    return "0 s"


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines) if rows else ""


def marked(text, met):
    return text if met else f"**{text}, missed**"


def goal_rows(results, wanted):
    """Each goal's label, its ratio if it has a rival, and its row of the table."""
    for goal in wanted:
        times = {who: result["seconds"] for who, result in results.get(goal.job, {}).items()}
        rival = min((who for who in goal.rivals if who in times), key=times.get, default=None)
        ours = times.get(f"error of {rival}" if goal.who == goals.EQUAL_ERROR else goal.who)
        label = goal.job if goal.who == "gpukde" else f"{goal.job}, {goal.who}"
        if ours and rival:
            ratio = times[rival] / ours
            digits = 2 if ratio < 10 else int(0 < goal.ratio - ratio < 1)
            outcome = marked(f"{ratio:,.{digits + (0 < goal.ratio - ratio < 0.005)}f}x", ratio >= goal.ratio)
            row = [label, duration(ours), f"{rival} {duration(times[rival])}", f"{goal.ratio:g}x", outcome]
            yield f"{label} / {rival}", ratio, row
        elif ours and not goal.rivals:
            yield (
                label,
                None,
                [label, duration(ours), "", duration(goal.seconds), marked(duration(ours), ours <= goal.seconds)],
            )


def goal_table(results, wanted):
    return table(["Job", "gpukde", "Rival", "Goal", "Result"], [row for *_, row in goal_rows(results, wanted)])


def cost_table(results):
    rows = []
    for job, who, (rival,), most, _ in goals.cost_goals():
        if {who, rival} <= set(results.get(job, ())):
            ours, theirs = (results[job][name]["seconds"] for name in (who, rival))
            outcome = marked(f"{ours / theirs:.{2 if ours < 10 * theirs else 0}f}x", ours <= most * theirs)
            label = job if who == "gpukde" else f"{job}, {who}"
            rows.append([label, duration(ours), f"{rival} {duration(theirs)}", f"{most:g}x", outcome])
    return table(["Job", "gpukde", "Beside", "At most", "Takes"], rows)


def named(results, prefix):
    return {job.removeprefix(prefix): result for job, result in results.items() if job.startswith(prefix)}


def error_table(results):
    rows = [
        [job, who, duration(own["seconds"]), f"{own['peak_error']:.0e}", f"{own['relative_error']:.0e}"]
        for job, result in results.items()
        for who, own in result.items()
        if "peak_error" in own and not who.startswith(("rtol", "error"))
        if who != "meshgrid" or not job.endswith("4,096")
    ]
    return table(["Job", "Contender", "Time", "Worst error ÷ peak", "Worst relative error"], rows)


def cliff_table(results):
    jobs = named(results, "cliffs: ")
    rows = []
    for shape in next(iter(jobs.values()), {}):
        ratios = [result[shape]["seconds"] / result["clusters"]["seconds"] for result in jobs.values()]
        cells = [marked(f"{ratio:.1f}x", ratio <= goals.CLIFF) for ratio in ratios]
        if shape == "clusters":
            cells = [duration(result[shape]["seconds"]) for result in jobs.values()]
        rows.append([shape.replace("_", " "), *cells])
    return table(["Data", *jobs], rows)


def corner_table(results):
    rows = [
        [job, duration(ours), duration(plain), f"{ours / plain:,.0f}x"]
        for job, result in named(results, "corner: ").items()
        for ours, plain in [(result["gpukde"]["seconds"], result["pdf"]["seconds"])]
    ]
    return table(["Slow corner", "Time", "Plain density", "Takes"], rows)


def column_table(results):
    rows = [
        [job, duration(ours), duration(loop), marked(f"{loop / ours:.1f}x", round(loop / ours, 1) >= 1)]
        for job, result in named(results, "columns: ").items()
        for ours, loop in [(result["gpukde"]["seconds"], result["a loop"]["seconds"])]
    ]
    return table(["Columns of weights, at the points", "One call", "A loop", "Gain (goal: 1x)"], rows)


def planner_text(results):
    ratios = {
        job: result["auto"]["seconds"] / min(own["seconds"] for own in result.values())
        for job, result in named(results, "planner: ").items()
    }
    if not ratios:
        return ""
    missed = [f"{job} ({ratio:.2f}x)" for job, ratio in ratios.items() if ratio > goals.PLANNER]
    text = f'`method="auto"` is within {goals.PLANNER}x of the best forced method in {len(ratios) - len(missed)} of '
    return (
        text
        + f"{len(ratios)} jobs. "
        + (f"It misses: {'; '.join(missed)}.\n" if missed else f"The worst is {max(ratios.values()):.2f}x.\n")
    )


def memory_tables(results):
    growth = [
        [
            job,
            *(
                text
                for key, show in (("seconds", duration), ("bytes", describe_bytes))
                for text in (show(small[key]), f"{large[key] / small[key]:.1f}x")
            ),
        ]
        for job, result in named(results, "growth: ").items()
        for small, large in [(result["x1"], result["x10"])]
    ]

    def sizes(job, label, most):
        return [
            [label.format(who), duration(own["seconds"]), marked(describe_bytes(own["bytes"]), own["bytes"] < most)]
            for who, own in results.get(job, {}).items()
        ]

    return [
        table(["Job", "Time", "At ten times the size", "Memory", "At ten times the size"], growth),
        table(
            ["1e7 points at 1e5 locations", "Time", "Memory (goal: under 1 GB)"],
            sizes("1e7 points at 1e5 locations", '`method="{}"`', goals.MOST_BYTES),
        ),
        table(
            [goals.EMBEDDING_MEMORY, "Time", "Memory (goal: under 1 GB)"],
            sizes(goals.EMBEDDING_MEMORY, "{}", goals.MOST_BYTES),
        ),
        table(
            ["20,000 sparse columns, 1e5 points at 1,000 locations", "Time", "Memory (goal: under 1 GB)"],
            sizes("20,000 sparse columns at 1,000 locations", '`method="{}"`', goals.MOST_BYTES),
        ),
        *(
            table(
                [f"The command, {rows} points → 1,024²", "Time", "Memory (goal: under 600 MB)"],
                sizes(f"file: {rows} → 1,024²", "from .{}", goals.MOST_FILE_BYTES),
            )
            for rows in ("1e7", "1e8", "2e8")
        ),
    ]


def replace_section(name, parts):
    page = DOCS / "benchmarks.md"
    start, stop = f"<!-- {name} -->", f"<!-- end {name} -->"
    text = "\n".join(filter(None, parts))
    section = re.compile(f"{re.escape(start)}.*{re.escape(stop)}", re.DOTALL)
    page.write_text(section.sub(lambda _: f"{start}\n{text}{stop}", page.read_text("utf-8")), "utf-8")
    print(text)


def versions(*names):
    return ", ".join(f"{name} {found.version}" for name in names for found in metadata.distributions(name=name))


def main(path):
    run = json.loads(Path(path).read_text("utf-8"))
    results = defaultdict(dict)
    for entry in run["benchmarks"]:
        results[entry["group"]][entry["extra_info"]["who"]] = {
            **entry["extra_info"],
            "seconds": entry["stats"]["median"],
        }
    backends = run["machine_info"]["backends"]
    names = "numpy", "numba", "scipy", "jax", "KDEpy", "KDExpress", "scikit-learn", "statsmodels", "seaborn"
    if named(results, "GPU "):
        gpus = [name for name in backends if name != "cpu"]
        libraries = "numpy", "numba", "pykeops", "jax", "KDExpress"
        heading = f"{'; '.join(map(backends.get, gpus))}; CPU: {backends['cpu']}; {versions(*libraries)}.\n"
        wanted = [goals.GPU_BINNED, *(goal for name in gpus for goal in goals.gpu_goals(name))]
        replace_section("GPU", [heading, goal_table(results, wanted)])
    if any(not job.startswith("GPU ") for job in results):
        avx512 = "AVX-512" in backends["cpu"]
        wanted = goals.cpu_goals(avx512)
        heading = f"{run['machine_info']['cpu']['brand_raw']}, {backends['cpu']}; {versions(*names)}.\n"
        parts = [
            goal_table(results, wanted),
            cost_table(results),
            error_table(results),
            cliff_table(results),
            corner_table(results),
            column_table(results),
            planner_text(results),
        ]
        replace_section("AVX-512" if avx512 else "AVX2", [heading, *parts, *memory_tables(results)])
        if importlib.util.find_spec("matplotlib") and "1e6 → 512²" in results and "growth: 1e6 → 512²" in results:
            from benchmarks import charts

            charts.speedups(
                [(label, ratio) for label, ratio, _ in goal_rows(results, wanted) if ratio],
                backends["cpu"],
                DOCS / "speedups.png",
            )
            charts.error_against_time(results["1e6 → 512²"], backends["cpu"], DOCS / "error-time.png")


if __name__ == "__main__":
    main(sys.argv[1])
