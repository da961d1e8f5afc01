"""One picture of each kind. It needs pandas. Run: python examples/gallery.py [FOLDER]"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from gpukde import plot

folder, rng = Path(sys.argv[1] if len(sys.argv) > 1 else "."), np.random.default_rng(0)
pima = pd.read_csv(Path(__file__).parent / "data" / "pima.csv")
pima = pima.rename(columns={"glu": "glucose", "bmi": "body mass index", "type": "diabetes"})


def panels(count):
    return Figure(figsize=(9.6, 3.2), layout="constrained").subplots(1, count)


# Curves: filled for each class, with the regions that hold 68% and 95%, and with a confidence band.
left, middle, right = panels(3)
plot.density(pima, x="glucose", by="diabetes", fill=True, ax=left)
plot.density(pima, x="glucose", levels=[0.68, 0.95], ax=middle)
plot.density(pima, x="age", bounds=(21, None), band=0.95, ax=right)
left.figure.savefig(folder / "curves.png")

# Two columns: filled contours for each class, heavy tails in log colours, and points in the colour of their density.
left, middle, right = panels(3)
plot.density(pima, x="glucose", y="body mass index", by="diabetes", levels=[0.5, 0.9], fill=True, ax=left)
plot.density(rng.standard_t(4, (50_000, 2)), 0.5, log=True, ax=middle)
plot.scatter(pima, x="glucose", y="body mass index", ax=right)
left.figure.savefig(folder / "maps.png")

# Simulated weather, as a ridge for each month and as violins.
days = pd.DataFrame({"date": pd.date_range("1995-01-01", "2024-12-31")})
days["temperature (°C)"] = (
    11 - 9 * np.cos(2 * np.pi * (days.date.dt.day_of_year - 20) / 365) + rng.normal(0, 3, len(days))
)
days["month"] = pd.Categorical(days.date.dt.strftime("%b"), days.date.dt.strftime("%b").unique())
left, right = panels(2)
plot.violins(days, x="temperature (°C)", by="month", ridge=True, quartiles=False, ax=left)
plot.violins(pima, y="glucose", by=pd.cut(pima.age, [20, 25, 30, 40, 50, 85]), color="#bd1f01", ax=right)
left.figure.savefig(folder / "ridges.png")

# Simulated earthquakes on an arc across the date line: when they happened, and where.
along, start = rng.beta(2, 2, 4000), pd.Timestamp("2024-01-01")
quakes = pd.DataFrame({"longitude": (165 + 40 * along + 180) % 360 - 180, "latitude": 51 + 28 * (along - 0.4) ** 2})
quakes += rng.normal(0, 0.4, quakes.shape)
elapsed = np.where(along < 0.3, 130 + rng.exponential(25, 4000), rng.uniform(0, 365, 4000)) % 365
quakes["date"] = start + pd.to_timedelta(elapsed, "D")
left, right = panels(2)
plot.density(quakes, "4d", x="date", bounds=(start, "2025-01-01"), normalize=False, fill=True, ax=left)
plot.density(quakes, 50, x="longitude", y="latitude", sphere="earth", ax=right)
left.figure.savefig(folder / "quakes.png")
