"""Soft and rigid versions of an ellipse, under both measures. This draws the manual's figure."""

from matplotlib.figure import Figure

import coarea
import coarea.plots

ELLIPSE = coarea.from_log_density(
    lambda p: 0.0, {"x": (), "y": ()}, derived={"level": lambda p: p["x"] ** 2 / 9 + p["y"] ** 2}
).constrain("level", 1.0)


def main():
    report = coarea.compare(ELLIPSE, scales=[2.0, 1.0, 0.5, 0.2, 0.05], seed=1)
    print(report)
    figure = Figure(figsize=(11, 3.2), layout="constrained")
    left, middle, right = figure.subplots(1, 3)
    coarea.plots.level_set(report.run("conditional", 0.2).trace, ["x", "y"], ax=left, color="0.5")
    coarea.plots.level_set(report.run("conditional").trace, ["x", "y"], ax=left)
    left.set_title("soft at scale 0.2, and rigid", fontsize="small")
    coarea.plots.convergence(report, "x", "sd", ax=middle)
    coarea.plots.marginals(report, "x", ax=right)
    figure.savefig("fixman.png", dpi=130)
    print("Saved fixman.png.")


if __name__ == "__main__":
    main()
