"""The default classifier beside the generative rule and two stock classifiers on the same terms.

python examples/classifiers.py
"""

import warnings

import numpy as np
from fedecomp.models import gaussian_hmm, gaussian_mixture, pim
from sklearn.datasets import load_breast_cancer, load_digits, load_wine
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

import fedecomp as fd


def hmm_sequences(seed):
    """1200 sequences of 20 steps from three similar HMMs, so that the declared model is exactly right."""
    random = np.random.default_rng(seed)
    means, X = 2 * random.normal(size=(3, 4)), []
    for _ in range(3):
        params = {
            "start": np.full(3, 1 / 3),
            "transition": random.dirichlet(np.full(3, 4), 3),
            "mean": means + 0.3 * random.normal(size=(3, 4)),
            "scale": np.ones((3, 4)),
        }
        X.append(gaussian_hmm(states=3).with_params(params).sample(400, {"time": 20}, random)["x"])
    return np.concatenate(X), np.repeat(np.arange(3), 400)


def accuracies(X, y, train_size, seed, model, options):
    X, X_test, y, y_test = train_test_split(X, y, train_size=train_size, stratify=y, random_state=seed)
    default = fd.FreeEnergyClassifier(model, random_state=seed, **options).fit(X, y)
    lowest = np.argmin([fit.free_energy(X_test) for fit in default.models_], axis=0)
    terms, test_terms = default.features_.transform(X), default.features_.transform(X_test)
    stock = [make_pipeline(StandardScaler(), classifier).fit(terms, y) for classifier in (LogisticRegression(), SVC())]
    generative = np.mean(default.classes_[lowest] == y_test)
    return [generative, *(classifier.score(test_terms, y_test) for classifier in stock), default.score(X_test, y_test)]


digits = load_digits()
TASKS = {
    "sampled HMMs": (hmm_sequences, 45, gaussian_hmm(states=3), {}),
    "wine": (lambda _: load_wine(return_X_y=True), 0.5, gaussian_mixture(components=2), {}),
    "breast cancer": (lambda _: load_breast_cancer(return_X_y=True), 0.5, gaussian_mixture(components=2), {}),
    "digits": (lambda _: (digits.images, digits.target), 0.5, pim(parts=3), {"infer_tol": 1e-5}),
}

warnings.simplefilter("ignore", ConvergenceWarning)
print(f"{'':14}", *(f"{name:>11}" for name in ("generative", "logistic", "RBF SVM", "default")))
for name, (load, train_size, model, options) in TASKS.items():
    found = 100 * np.array([accuracies(*load(seed), train_size, seed, model, options) for seed in range(3)])
    print(f"{name:14}", *(f"{column.mean():5.1f} ± {column.std():3.1f}" for column in found.T), flush=True)
