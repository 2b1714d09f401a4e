"""Classify scikit-learn's handwritten digits by the free-energy terms of one probabilistic index map per class.

python examples/digits.py [PICTURE]
"""

import argparse

import numpy as np
from fedecomp.models import pim
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import fedecomp as fd

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("picture", nargs="?", default="digits_parts.png", help="where to save the learned parts")
picture = parser.parse_args().picture

digits = load_digits()
X, X_test, y, y_test = train_test_split(
    digits.images, digits.target, test_size=0.5, stratify=digits.target, random_state=0
)

classifier = fd.FreeEnergyClassifier(pim(parts=3), infer_tol=1e-5, random_state=0).fit(X, y)

lowest = np.argmin([fit.free_energy(X_test) for fit in classifier.models_], axis=0)
print(f"lowest free energy: {np.mean(classifier.classes_[lowest] == y_test):.1%}")
print(f"free-energy terms:  {classifier.score(X_test, y_test):.1%}")

fd.plots.parts(classifier.models_, "layout", labels=classifier.classes_).savefig(picture)
print(f"saved the learned parts in {picture}")
