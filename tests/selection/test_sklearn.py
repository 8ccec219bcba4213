"""The estimators, as scikit-learn and its users drive them."""

import pickle
import subprocess
import sys

import joblib
import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import sparse
from sklearn.datasets import load_iris
from sklearn.decomposition import PCA
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.utils.estimator_checks import parametrize_with_checks

from neonish.backends import cleanup_backend
from neonish.core.context import find_backend
from neonish.sklearn import Classifier, Regressor
from tests.conftest import ROOT

QUICK = {"epochs": 3, "learning_rate": 0.03, "backend": "cpu", "audit": False, "random_state": 0}
#: Repeated rows make other batches, and so other steps.
REPEATS = {
    f"check_sample_weight_equivalence_on_{form}_data": "training is stochastic"
    for form in ("dense", "sparse")
}


@pytest.mark.filterwarnings("ignore::neonish.data.DataWarning")
@parametrize_with_checks(
    [Classifier(16, **QUICK), Regressor(16, **QUICK)], expected_failed_checks=lambda _: REPEATS
)
def test_conformance(estimator, check):
    check(estimator)


def customers(count=240):
    """Those on the gold plan, and those of unknown age, stay."""
    random = np.random.RandomState(0)
    plan, is_known = random.choice(["gold", "basic", "trial"], count), random.rand(count) < 0.8
    frame = pd.DataFrame(
        {
            "id": np.arange(count),
            "plan": pd.Categorical(plan),
            "age": pd.array(np.where(is_known, random.randint(18, 80, count), None), "Int64"),
            "since": pd.date_range("2020-01-01", periods=count),
            "is_new": random.rand(count) < 0.5,
        }
    )
    return frame, pd.Series(np.where((plan == "gold") | ~is_known, "stays", "goes"))


def test_with_no_argument_and_no_default_backend():
    X, y = customers()
    fitted = Classifier().fit(X[:200], y[:200])
    assert fitted.score(X[200:], y[200:]) > 0.9
    assert fitted.classes_.tolist() == ["goes", "stays"]
    assert fitted.model_.metadata["preprocessing"]["columns"] == list(X.columns)
    assert fitted.model_.predict(X[:3]).labels.tolist() == fitted.predict(X[:3]).tolist()
    assert find_backend() is None


def test_frames_and_arrays_of_the_same_rows_give_the_same(cpu):
    X, y = customers()
    unsplit = Classifier(**QUICK, validation_fraction=0)
    expected = unsplit.fit(X, y).predict_proba(X)
    rows = X.astype(object).where(X.notna(), None)
    for same in (pl.DataFrame(rows.to_dict("list")), X.to_numpy(), pd.DataFrame(rows.to_numpy())):
        np.testing.assert_allclose(unsplit.fit(same, y).predict_proba(same), expected)
    assert find_backend() is cpu


def test_columns_must_be_those_of_training():
    X, y = customers()
    fitted = Classifier(**QUICK).fit(X, y)
    with pytest.raises(ValueError, match="missing:\n- age"):
        fitted.predict(X.drop(columns="age"))
    with pytest.warns(UserWarning, match="does not have valid feature names"):
        np.testing.assert_array_equal(fitted.predict(X.to_numpy()), fitted.predict(X))


def test_several_targets_in_their_own_units():
    codes, amounts = np.arange(300) % 3, np.random.RandomState(0).randn(300)
    X, y = np.stack([codes, amounts], 1), np.stack([1e6 + 1e4 * amounts, 1e-3 * (codes == 1)], 1)
    fitted = Regressor((), categorical=[0], **QUICK | {"epochs": 20}).fit(X, y)
    assert fitted.score(X, y) > 0.98  # which no line through the codes can reach


@pytest.mark.parametrize("how", ["class_weight", "sample_weight"])
def test_weights_move_the_probabilities(how):
    X, y = np.random.RandomState(0).randn(400, 1), np.where(np.arange(400) % 5, "no", "yes")
    fitted = Classifier((), **QUICK | {"epochs": 10}, validation_fraction=0)
    assert fitted.fit(X, y).predict_proba(X)[:, 1].mean() == pytest.approx(0.2, abs=0.05)
    if how == "class_weight":
        fitted.set_params(class_weight="balanced").fit(X, y)
    else:
        fitted.fit(X, y, sample_weight=np.where(y == "yes", 4, 1))
    assert fitted.predict_proba(X)[:, 1].mean() == pytest.approx(0.5, abs=0.05)


def test_a_row_without_weight_might_as_well_be_absent():
    X, y = load_iris(return_X_y=True)
    weights = np.arange(150) % 3
    X[weights == 0] = 1e6
    kept = Regressor(**QUICK).fit(X[weights > 0], y[weights > 0], weights[weights > 0])
    np.testing.assert_array_equal(Regressor(**QUICK).fit(X, y, weights).predict(X), kept.predict(X))


def test_a_search_over_a_pipeline_in_two_processes(tmp_path, cpu):
    X, y = load_iris(return_X_y=True)
    pipeline = make_pipeline(PCA(2), Classifier(**QUICK | {"epochs": 8}))
    grid = {"classifier__learning_rate": [1e-9, 0.03]}
    search = GridSearchCV(pipeline, grid, cv=2, n_jobs=2, error_score="raise").fit(X, y)
    assert search.best_params_ == {"classifier__learning_rate": 0.03} and search.best_score_ > 0.8
    joblib.dump(search, tmp_path / "search.joblib")
    cleanup_backend()
    for twin in (joblib.load(tmp_path / "search.joblib"), pickle.loads(pickle.dumps(search))):
        np.testing.assert_array_equal(twin.predict_proba(X), search.predict_proba(X))
    assert find_backend() is None


def test_a_pipeline_may_encode_categories_as_a_sparse_matrix():
    plans = customers()[0][["plan"]]
    pipeline = make_pipeline(OneHotEncoder(), Classifier(**QUICK))
    assert pipeline.fit(plans, plans.plan == "gold").score(plans, plans.plan == "gold") == 1
    with pytest.raises(ValueError, match=r"X is sparse.*8 GiB"):
        Classifier().fit(sparse.csr_array((100_000, 100_000)), np.arange(100_000) % 2)


@pytest.mark.parametrize(
    ("cells", "cause"),
    [
        ([f"n{n}x" for n in range(40)], "nor categories that recur"),
        ([f"this is sentence number {n} of many" for n in range(40)], "has a text in column"),
        (["01/02/2020", "02/03/2020"] * 20, "the day or the month"),
        (["1,200", "2,300"] * 20, "decimals or thousands"),
        (["x", *map(str, range(39))], "'x' is not a number.*`categorical`"),
    ],
)
def test_a_refusal_names_no_flag(cells, cause):
    with pytest.raises(ValueError, match=cause) as caught:
        Classifier(**QUICK).fit(pd.DataFrame({"a": cells, "b": np.arange(40) % 7}), [0, 1] * 20)
    assert "--" not in str(caught.value)
    assert "convert or drop the column" in str(caught.value)


def test_nothing_else_imports_scikit_learn():
    script = "import sys, neonish.cli.eval, neonish.cli.train; sys.exit('sklearn' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=False).returncode == 0
