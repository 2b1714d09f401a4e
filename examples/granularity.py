"""Choose a granularity with a tenth of the finest one's columns, and compare the two on held-out data.

python examples/granularity.py digits
python examples/granularity.py splice PATH/splice.data
"""

import argparse
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from datasets import read_dna
from fedecomp.models import latent_class, pim
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import fedecomp as fd

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("task", choices=["digits", "splice"])
parser.add_argument("path", nargs="?", type=Path, default="splice.data", help="the UCI splice-junction file")
parser.add_argument("--splits", type=int, default=3)
arguments = parser.parse_args()

cache = TemporaryDirectory()
options = {"memory": cache.name}  # Every granularity shares one fit.
if arguments.task == "digits":
    digits = load_digits()
    X, y, model, axes = digits.images, digits.target, pim(parts=3), ("row", "column")
    options |= {"infer_tol": 1e-5}
else:
    (X, y), model, axes = read_dna(arguments.path), latent_class(classes=3), ("item",)

results = {"state": [], "chosen": [], "finest": []}
for seed in range(arguments.splits):
    X_train, X_test, y_train, y_test = train_test_split(X, y, test_size=0.5, stratify=y, random_state=seed)
    options["random_state"] = seed
    finest = fd.FreeEnergyFeatures(model, "configuration", axes, **options).fit(X_train, y_train)
    budget = len(finest.get_feature_names_out()) // 10
    chosen = fd.choose_granularity(model, X_train, y_train, budget, axes=axes, **options)
    print(f"split {seed}:", {term: split for term, split in chosen.items() if split != "factor"})
    for name, granularity, keep in (("state", "state", ()), ("chosen", chosen, ()), ("finest", "configuration", axes)):
        classifier = fd.FreeEnergyClassifier(model, granularity=granularity, keep=keep, **options).fit(X_train, y_train)
        results[name].append((classifier.classifier_.n_features_in_, 100 * classifier.score(X_test, y_test)))
        print("  {:6} {:5} columns, {:.1f}%".format(name, *results[name][-1]), flush=True)

for name, found in results.items():
    columns, accuracy = np.array(found).T
    print(f"{name:6} at most {columns.max():5.0f} columns, {accuracy.mean():.1f} ± {accuracy.std():.1f}%")
cache.cleanup()
