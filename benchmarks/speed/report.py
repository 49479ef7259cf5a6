"""Measurements as text, and as a chart."""

from statistics import median

# Two networks of 4 x 64 x 64, with 2 and 1 outputs: one forward pass, then a forward and a backward in 4 epochs.
PPO_FLOPS_PER_STEP = 2 * (2 * (4 * 64 + 64 * 64) + 3 * 64) * (1 + 3 * 4)
_PPO_BENCHMARKS = "small", "wide", "sweep"
_COMPILE_TARGET = 0.8


def _best(result, name):
    return max((setup for setup in result["setups"] if setup["name"] == name), key=lambda s: median(s["speeds"]))


def _ratios(ours, theirs):
    return [one / other for one, other in zip(ours, theirs, strict=True)]


def comparisons(name, result):
    """`(what, the rounds' ratios, target)`, where a higher ratio is better for fenv."""
    libraries = dict.fromkeys(setup["name"] for setup in result["setups"])
    for peer, target in result["targets"].items():
        for ours in (library for library in libraries if library.startswith("fenv")):
            ratios = _ratios(_best(result, ours)["speeds"], _best(result, peer)["speeds"])
            yield f"{ours} against {peer}", ratios, target
    if name == "small":
        ours, theirs = (
            min((setup["compile_seconds"] for setup in result["setups"] if setup["name"] == who), key=median)
            for who in ("fenv", "Rejax")
        )
        yield "compiling, fenv against Rejax", _ratios(theirs, ours), round(1 / _COMPILE_TARGET, 2)


def describe(name, result):
    flops = result["machine"]["matmul_flops"]
    lines = [f"\n{name}: {result['work']}"]
    for setup in result["setups"]:
        who, speeds = ", ".join(filter(None, (setup["name"], setup["setup"]))), setup["speeds"]
        rate = f"{median(speeds):,.0f} steps/s ({min(speeds):,.0f} to {max(speeds):,.0f})" * (name != "command")
        costs = f"{median(setup['seconds']):.2f} s a round, compile {median(setup['compile_seconds']):.1f} s"
        share = f", {median(speeds) * PPO_FLOPS_PER_STEP / flops:.0%} of the matmul limit" * (name in _PPO_BENCHMARKS)
        lines.append(f"  {who:28}{rate:50}{costs}, peak {setup['peak_mib']:,.0f} MiB{share}")
    for what, ratios, target in comparisons(name, result):
        verdict = f", target {target}x: {'met' if median(ratios) >= target else 'MISSED'}" if target else ""
        lines.append(f"  {what}: {median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f}){verdict}")
    if name == "scaling":
        base, *larger = result["setups"]
        for setup in larger:
            seconds, compiling = (median(_ratios(setup[key], base[key])) for key in ("seconds", "compile_seconds"))
            memory = setup["program_mib"] / base["program_mib"]
            lines.append(
                f"  {setup['name']}: time {seconds:.1f}x, program memory {memory:.1f}x, compile {compiling:.2f}x"
            )
    return "\n".join(lines)


def chart(results, path):
    from matplotlib.figure import Figure

    rows = [
        (f"{result['work']}\n{what}", ratios)
        for name, result in results.items()
        for what, ratios, target in comparisons(name, result)
        if target
    ]
    if not rows:
        return
    figure = Figure(figsize=(9, 1 + 0.42 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for place, (_, ratios) in enumerate(rows):
        typical = median(ratios)
        axes.barh(place, typical - 1, 0.6, 1, color="tab:blue" if typical >= 1 else "tab:orange")
        axes.hlines(place, min(ratios), max(ratios), "black", linewidth=1)
        axes.text(1.04 * max(*ratios, 1), place, f"{typical:.2f}x", va="center", fontsize=8)
    axes.set_yticks(range(len(rows)), [label for label, *_ in rows], fontsize=8)
    axes.set(xscale="log", ylim=(len(rows) - 0.4, -0.6), xlabel="fenv's speed over the peer's")
    axes.set_xticks(ticks := [0.5, 1, 2, 4, 8, 16], [f"{tick}x" for tick in ticks])
    axes.minorticks_off()
    axes.margins(x=0.1)
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.set_title("Black: the rounds' range. Orange: fenv is slower.", fontsize=9)
    figure.savefig(path, dpi=100)
