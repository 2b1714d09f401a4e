"""Each picture holds the numbers that it claims to show."""

import subprocess
import sys

import matplotlib
import numpy as np
import pytest
from fedecomp.models import gaussian_hmm, gaussian_mixture, pim
from matplotlib import pyplot
from matplotlib.patches import Ellipse, FancyArrowPatch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import confusion_matrix, roc_auc_score
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from tasks import blobs, sequences

import fedecomp as fd
from fedecomp import plots
from fedecomp.research.comparing import Comparison, Row

matplotlib.use("Agg")
pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
IMAGES = np.random.default_rng(0).normal(size=(6, 4, 5)) + 5 * (np.arange(5) > 2)


@pytest.fixture(autouse=True)
def render_and_close():
    yield
    for number in pyplot.get_fignums():
        pyplot.figure(number).canvas.draw()
    pyplot.close("all")


@pytest.fixture(scope="module")
def fitted():
    return pim(2).fit(IMAGES, max_iter=5, random_state=0)


def images(figure):
    return np.array([image.get_array() for ax in figure.axes for image in ax.images])


def test_importing_the_package_does_not_import_matplotlib():
    code = "import sys, fedecomp; fedecomp.plots.history; sys.exit('matplotlib' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_history(fitted):
    np.testing.assert_array_equal(plots.history([fitted], ["a"]).axes[0].lines[0].get_ydata(), fitted.history)
    with pytest.raises(ValueError, match="one label for each"):
        plots.history(fitted, ["a", "b"])


def test_parts_and_posteriors(fitted):
    layout = fitted.params["layout"]
    np.testing.assert_array_equal(images(plots.parts(fitted, "layout")), [layout[..., 0], layout[..., 1]])
    np.testing.assert_array_equal(images(plots.parts(fitted, "layout", axis=0, shape=(2, 5))), layout.reshape(4, 2, 5))
    drawn, s = images(plots.posterior(fitted, IMAGES, "s", images=IMAGES)), fitted.posterior(IMAGES)["s"]
    np.testing.assert_array_equal(drawn[3:6], [IMAGES[1], s[1, ..., 0], s[1, ..., 1]])
    with pytest.raises(ValueError, match=r"no parameter 'map'.*'layout'"):
        plots.parts(fitted, "map")


def test_bars_and_maps_of_terms(fitted):
    terms = fitted.decompose(IMAGES, "state", keep=("row", "column"))
    bars = [bar.get_width() for bar in plots.terms(terms, 2).axes[0].patches]
    assert (len(bars), sum(bars)) == (41, pytest.approx(terms.values[2].sum()))

    figure = plots.term_maps(terms, ("row", "column"), sample=2)
    row = next(ax for ax in figure.axes if ax.get_ylabel() == "cross-entropy s")
    expected = -fitted.posterior(IMAGES)["s"][2] * np.log(fitted.params["layout"])
    np.testing.assert_allclose(row.images[0].get_array(), expected[..., 0], atol=1e-9)
    with pytest.raises(ValueError, match="kept"):
        plots.term_maps(terms, "time")


def test_terms_and_posteriors_along_one_plate():
    X, _ = sequences(24)
    fit = gaussian_hmm(2).fit(X, random_state=0)
    terms = fit.decompose(X, "state", keep={"time": 4})
    ax = next(ax for ax in plots.term_maps(terms, "time").axes if ax.get_title() == "cross-entropy x")
    values = {
        (c.at["z"], c.at["time"]): v for c, v in zip(terms.columns, terms.values[0], strict=True) if c.factor == "x"
    }
    np.testing.assert_array_equal(ax.images[0].get_array(), [[values[z, t] for t in range(4)] for z in range(2)])
    drawn = plots.posterior(fit, X[:2], "z").axes[1].images[0].get_array()
    np.testing.assert_allclose(drawn, fit.posterior(X)["z"][1].T, atol=1e-9)


def test_weights_are_those_on_the_own_models_terms():
    linear = make_pipeline(StandardScaler(), OneVsRestClassifier(LogisticRegression()))
    classifier = fd.FreeEnergyClassifier(gaussian_mixture(2), linear, random_state=0).fit(*blobs(60))
    own = np.abs(classifier.classifier_[-1].estimators_[1].coef_[0, 6:12])
    heights = [bar.get_height() for ax in plots.weights(classifier, ["bee"]).axes for bar in ax.patches]
    np.testing.assert_allclose(heights, own / own.sum())
    with pytest.raises(ValueError, match="Expected a linear classifier"):
        plots.weights(classifier.set_params(classifier=None).fit(*blobs(60)))


def test_roc_and_confusion():
    X, y = blobs(60, spread=0.7, classes=2)
    classifier = fd.GenerativeClassifier(gaussian_mixture(2), random_state=0).fit(X, y)
    curve = plots.roc({"rule": classifier}, X, y).axes[0].lines[0]
    area = np.trapezoid(curve.get_ydata(), curve.get_xdata())
    assert area == pytest.approx(roc_auc_score(y, classifier.decision_function(X)))
    np.testing.assert_allclose(
        images(plots.confusion(classifier, X, y))[0], confusion_matrix(y, classifier.predict(X)) / 30
    )


def test_accuracy_against_columns():
    settings = [("generative", 2, 0.6), ("state", 30, 0.9), ("kind", 4, 0.7)]
    table = Comparison(tuple(Row("default", name, "both", size, score, 0.01, ()) for name, size, score in settings))
    ax = table.plot().axes[0]
    assert ax.containers[0].lines[0].get_xydata().tolist() == [[4, 0.7], [30, 0.9]]
    assert list(ax.lines[0].get_ydata()) == [0.6, 0.6]


def test_a_plate_frames_exactly_its_variables():
    ax = plots.graph(pim(2), IMAGES).axes[0]
    names = {"s", "x", "colour", "precision", "layout", "hue", "spread", "shape", "rate"}
    places = {text.get_text(): text.get_position() for text in ax.texts if text.get_text() in names}
    assert len(set(places.values())) == len(names)
    frames = [p.get_bbox() for p in ax.patches if not p.get_fill() and not isinstance(p, FancyArrowPatch)]
    assert [{name for name, at in places.items() if frame.contains(*at)} for frame in frames] == [{"s", "x"}] * 2
    assert sum(isinstance(patch, Ellipse) for patch in ax.patches) == 4
    assert sum(isinstance(patch, FancyArrowPatch) for patch in ax.patches) == 8


def test_a_chain_has_one_dashed_arrow_and_its_block():
    ax = plots.graph(gaussian_hmm(2), sequences(24)[0]).axes[0]
    assert sum(p.get_linestyle() == "--" for p in ax.patches) == 1
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["z"]
