"""Draws the `beside-vllm` table of benchmarks/results.toml: `python -m benchmarks.chart`."""

from benchmarks.results import ROOT, read_results

CHART = ROOT / "docs" / "images" / "beside-vllm.svg"
TITLES = "One stream", "64 streams", "Long prompts", "256 mixed streams", "First token"
AHEAD, BEHIND = "#2a6fb0", "#d1762b"


def speedups() -> dict[str, list[float]]:
    """Each shape's speed over vLLM's in each workload. The last column holds times, not rates."""
    found = {}
    for shape, _card, *cells in read_results()["beside-vllm"]["table"][1:]:
        pairs = [[float(part.replace(",", "")) for part in cell.split("/")] for cell in cells]
        pairs[-1].reverse()
        found[shape] = [ours / theirs for ours, theirs in pairs]
    return found


def main() -> None:
    import matplotlib.pyplot as plt

    # Text stays text, and the same figures give the same file.
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 10})
    rows = speedups()
    figure, panels = plt.subplots(
        ncols=len(TITLES), sharey=True, figsize=(10, 3.6), layout="constrained"
    )
    for panel, title, values in zip(panels, TITLES, zip(*rows.values(), strict=True), strict=True):
        bars = panel.barh([*rows], values, color=[AHEAD if v >= 1 else BEHIND for v in values])
        panel.bar_label(bars, fmt="%.2f", padding=3, backgroundcolor="white", zorder=2.5)
        panel.axvline(1, color="black", linewidth=0.8)
        panel.set(title=title, xlim=(0, 1.35 * max(values)), xticks=[1], xticklabels=["vLLM"])
        panel.tick_params(length=0)
        panel.spines[:].set_visible(False)
    panels[0].invert_yaxis()
    figure.suptitle("Bulkhead's speed divided by vLLM 0.26's")
    figure.savefig(CHART, metadata={"Date": None})


if __name__ == "__main__":
    main()
