"""The probability of diabetes given plasma glucose. It needs pandas. Run: python examples/diabetes.py [FOLDER]"""

import sys
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

import gpukde

pima = pd.read_csv(Path(__file__).parent / "data" / "pima.csv")
figure = Figure(figsize=(9, 3.4), layout="constrained")
left, right = figure.subplots(1, 2)

# The density of glucose in each class and in all women, with R's default bandwidth.
gpukde.plot.density(pima.glu, "nrd0", ax=left, color="lightgrey", histogram=False, rug=False)
gpukde.plot.density(pima.glu, "nrd0", ax=left, by=pima.type, histogram=False)
left.set_title("Glucose by diabetes, and for all in grey")

# Bayes' rule on those densities, whose bandwidths were not chosen with their ratio in mind.
bayes = gpukde.KDEClassifier("nrd0").fit(pima[["glu"]], pima.type)
# A bandwidth that is chosen for the probability itself gives a smoother curve.
conditional = gpukde.ConditionalKDE(pima[["glu"]], pima.type)

gpukde.plot.posterior(bayes, ax=right, grid=conditional.grid(), linestyle="--", label="Bayes' rule")
gpukde.plot.posterior(conditional, ax=right, label=f"conditional, bw = {conditional.bandwidths['glu']:.2f}")
right.legend()
right.set_title("Diabetes given glucose")
figure.savefig(Path(sys.argv[1] if len(sys.argv) > 1 else ".") / "diabetes.png", dpi=100)
print("The probability of diabetes at a glucose of 160:", conditional.pdf(160, "Yes"))
