"""BBC news in five sections, half for training: mean accuracy per class, in percent."""

from functools import cache

import numpy as np
from datasets import read_articles
from fedecomp.models import plsa
from methods import default, plain, recipe, terms_and_scores
from protocol import Split, parse_options, random_splits, report
from scipy.sparse import csr_matrix
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.preprocessing import normalize

WORDS = 5000
TOPICS = 10
OPTIONS = {"max_iter": 50, "tol": 0, "infer_sweeps": 30, "dtype": "float32"}
BY_WORD = {"word": ("word",), "*": "state"}


def main() -> None:
    options = parse_options(__doc__, ["default", "recipe", "baseline", "best"])
    texts, labels = read_articles(options.folder)

    @cache
    def counts(split: Split) -> csr_matrix:
        """Every article's counts of the training articles' commonest words."""
        return CountVectorizer(stop_words="english", max_features=WORDS).fit(texts[split.train]).transform(texts)

    methods = {
        "default": lambda split: default(plsa(TOPICS), counts(split), split, **OPTIONS),
        "recipe": lambda split: recipe(plsa(TOPICS), counts(split), split, **OPTIONS),
        "baseline": lambda split: plain(np.sqrt(normalize(counts(split), "l1").toarray()), "word histogram", split),
        "best": lambda split: terms_and_scores(plsa(TOPICS), counts(split), split, BY_WORD, False, **OPTIONS),
    }
    report({"BBC": (random_splits(labels, 0.5, options), methods)}, options)


if __name__ == "__main__":
    main()
