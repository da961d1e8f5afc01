"""Finds outliers among scikit-learn's 64-pixel digits. Run: python examples/digits.py [PICTURE]

The images are from E. Alpaydin and C. Kaynak's "Optical Recognition of Handwritten Digits", in the UCI repository.
"""

import sys

import numpy as np
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from sklearn.metrics import roc_auc_score

import gpukde

images, labels = load_digits(return_X_y=True)

# The estimate sees the first half of the images, but none of their fours.
first = np.arange(len(images)) < len(images) // 2
known = images[first & (labels != 4)]
kde = gpukde.KDE(known, bw="isotropic")

# Outliers within the data: the rows that the others explain worst.
oddest = kde.leave_one_out(log=True).argsort()[:10]

# Outliers in new data: a digit that was never seen has a low density.
scores = kde.logpdf(images[~first])
auc = roc_auc_score(labels[~first] == 4, -scores)

if __name__ == "__main__":
    print(f"A four scores below another digit {auc:.0%} of the time.")
    figure = Figure(figsize=(9, 2.4), layout="constrained")
    rows = {"The oddest known images": known[oddest], "The oddest new images": images[~first][scores.argsort()[:10]]}
    for panel, (title, row) in zip(figure.subfigures(2), rows.items(), strict=True):
        panel.suptitle(title)
        for axes, image in zip(panel.subplots(1, 10), row, strict=True):
            axes.imshow(image.reshape(8, 8), cmap="gray_r")
            axes.set_axis_off()
    figure.savefig(sys.argv[1] if len(sys.argv) > 1 else "digits.png", dpi=110)
