"""Measures the diagnosis on faulty and healthy runs of XGBoost and LightGBM. Run it in the boosting environment.

Each run uses each library's scikit-learn class. It exits with 1 if any verdict is wrong.
"""

import argparse
import sys
import tempfile
import warnings
from pathlib import Path

import lightgbm
import numpy as np
import pandas as pd
import xgboost
from scipy import sparse
from sklearn import datasets
from sklearn.model_selection import train_test_split

from tensortap.sdk import record
from tensortap.trials import diagnose

CASES = {}
#: Trees of this size learn what the tasks below hold, and little of their noise.
MODEST = {"n_estimators": 40, "max_depth": 3, "learning_rate": 0.1}


def case(cause=None, where=""):
    def register(train):
        CASES[train.__name__] = train, cause, where
        return train

    return register


class Run:
    def __init__(self, library, seed):
        self.library = library
        self.seed = seed
        self.random = np.random.default_rng(seed)

    def table(self, rows=3000):
        x = pd.DataFrame(self.random.normal(size=(rows, 8)), columns=[f"x{number}" for number in range(8)])
        return x, 1.5 * x.x0 - x.x1 + x.x2 * x.x3

    def classes(self, rows=3000, shift=0.0):
        x, signal = self.table(rows)
        return x, (signal + self.random.logistic(size=rows) > shift).astype(int)

    def amounts(self):
        x, signal = self.table()
        return x, 100 + 10 * (signal + self.random.normal(size=len(x)))

    def split(self, x, y):
        return train_test_split(x, y, test_size=0.25, random_state=self.seed)

    def fit(self, x, y, x_valid=None, y_valid=None, *, regress=False, patience=None, metric=None, **settings):
        if x_valid is None:
            x, x_valid, y, y_valid = self.split(x, y)
        settings = {**MODEST, "n_jobs": 1, "random_state": self.seed, **settings}
        sets = [(x, y), (x_valid, y_valid)]
        if self.library == "xgboost":
            kind = xgboost.XGBRegressor if regress else xgboost.XGBClassifier
            kind(early_stopping_rounds=patience, eval_metric=metric, **settings).fit(x, y, eval_set=sets, verbose=False)
        else:
            kind = lightgbm.LGBMRegressor if regress else lightgbm.LGBMClassifier
            callbacks = [lightgbm.early_stopping(patience, verbose=False)] if patience else []
            kind(verbose=-1, **settings).fit(x, y, eval_set=sets, eval_metric=metric, callbacks=callbacks)


@case("trees_overfit")
def deep_trees_for_long(run):
    run.fit(*run.classes(), n_estimators=150, max_depth=8, learning_rate=0.3)


@case("trees_overfit")
def memorised_with_no_turn_for_the_worse(run):
    x, signal = run.table(1000)
    leaves = {"min_child_samples": 1, "num_leaves": 255} if run.library == "lightgbm" else {"reg_lambda": 0}
    run.fit(x, signal + run.random.normal(size=len(x)), regress=True, n_estimators=150, max_depth=12, **leaves)


@case("trees_overfit")
def regression_learns_the_noise(run):
    x, signal = run.table(1500)
    run.fit(x, signal + 3 * run.random.normal(size=len(x)), regress=True, n_estimators=150, learning_rate=0.4)


@case("trees_overfit")
def auc_falls(run):
    x, signal = run.table(6000)
    y = (0.6 * signal + run.random.logistic(size=len(x)) > 0).astype(int)
    run.fit(x, y, n_estimators=150, max_depth=6, learning_rate=0.4, metric="auc")


@case("feature_leaks_target", "refund_issued")
def label_under_another_name(run):
    x, y = run.classes()
    run.fit(x.assign(refund_issued=y), y)


@case("feature_leaks_target", "closed")
def label_with_a_few_flips(run):
    x, y = run.classes()
    run.fit(x.assign(closed=y ^ (run.random.random(len(y)) < 0.04)), y)


@case("feature_leaks_target", "days_to_cancel")
def missing_for_one_class(run):
    x, y = run.classes()
    run.fit(x.assign(days_to_cancel=np.where(y, run.random.exponential(9, len(y)), np.nan)), y)


@case("feature_leaks_target", "tax")
def tax_on_the_price(run):
    x, y = run.amounts()
    run.fit(x.assign(tax=(0.2 * y).round()), y, regress=True)


@case("feature_leaks_target", "commission")
def share_of_a_skewed_amount(run):
    x, y = run.amounts()
    y = np.exp(y / 10)
    run.fit(x.assign(commission=0.03 * y), y, regress=True, patience=5)


@case("feature_leaks_target", "row_id")
def file_sorted_by_class(run):
    x, y = run.classes()
    run.fit(x.assign(row_id=y.rank(method="first")), y)


@case("rows_in_both_sets")
def trained_on_everything(run):
    x, y = run.classes()
    run.fit(x, y, *run.split(x, y)[1::2])


@case("rows_in_both_sets")
def oversampled_before_the_split(run):
    x, y = run.classes(shift=2.5)
    rows = np.concatenate([np.arange(len(y)), run.random.choice(np.flatnonzero(y), 1500)])
    run.fit(x.iloc[rows], y.iloc[rows])


@case("rows_in_both_sets")
def slices_overlap_in_a_large_sparse_table(run):
    x = sparse.csr_matrix(run.random.normal(size=(60_000, 100)) * (run.random.random((60_000, 100)) < 0.6))
    y = (x[:, :4].toarray().sum(1) + run.random.logistic(size=60_000) > 0).astype(int)
    run.fit(x[:51_000], y[:51_000], x[50_000:], y[50_000:], n_estimators=6, colsample_bytree=0.5)


@case("trees_learn_nothing")
def labels_shuffled(run):
    x, y = run.classes()
    run.fit(x, run.random.permutation(y), max_depth=6)


@case("trees_learn_nothing")
def amounts_shuffled(run):
    x, y = run.amounts()
    run.fit(x, run.random.permutation(y), regress=True)


@case("trees_learn_nothing")
def learning_rate_far_too_low(run):
    run.fit(*run.classes(), learning_rate=1e-5)


@case("trees_learn_nothing")
def no_split_is_allowed(run):
    run.fit(*run.classes(), min_child_weight=1e6)


@case("boosting_diverges")
def learning_rate_far_too_high(run):
    run.fit(*run.amounts(), regress=True, learning_rate=2.5, n_estimators=25)


@case()
def classifier(run):
    run.fit(*run.classes())


@case()
def regressor(run):
    run.fit(*run.amounts(), regress=True, n_estimators=100)


@case()
def deep_trees_stopped_early(run):
    run.fit(*run.classes(), n_estimators=150, max_depth=8, learning_rate=0.3, patience=30)


@case()
def one_strong_feature(run):
    x, _ = run.table()
    run.fit(x, (4 * x.x0 + 0.5 * x.x1 + run.random.logistic(size=len(x)) > 0).astype(int))


@case()
def one_strong_feature_in_regression(run):
    x, _ = run.table()
    run.fit(x, 4 * x.x0 + x.x1 + run.random.normal(size=len(x)), regress=True)


@case()
def forecast_from_yesterday(run):
    x, _ = run.table()
    price = pd.Series(50 * np.sin(np.arange(len(x) + 1) / 40) + run.random.normal(size=len(x) + 1))
    x = x.assign(yesterday=price[:-1])
    y = price[1:]
    run.fit(x[:2400], y[:2400], x[2400:], y[2400:], regress=True)


@case()
def few_different_rows(run):
    x, y = run.classes()
    run.fit((x.iloc[:, :6] // 1.5).clip(-1, 1), y)


@case()
def weak_signal(run):
    x, signal = run.table(20_000)
    run.fit(x, (0.2 * signal + run.random.logistic(size=len(x)) > 0).astype(int))


@case()
def rare_class_weighted(run):
    run.fit(*run.classes(8000, shift=5), scale_pos_weight=30)


@case()
def rare_class_by_auc(run):
    run.fit(*run.classes(8000, shift=5), metric="auc")


@case()
def nearly_separable(run):
    x, y = run.classes()
    run.fit(x.assign(x7=3.5 * y + x.x7), y)


@case()
def very_few_rows(run):
    run.fit(*run.classes(160), n_estimators=20, max_depth=2)


@case()
def iris(run):
    run.fit(*datasets.load_iris(return_X_y=True), n_estimators=100)


@case()
def wine(run):
    run.fit(*datasets.load_wine(return_X_y=True))


@case()
def breast_cancer(run):
    run.fit(*datasets.load_breast_cancer(return_X_y=True), n_estimators=60)


@case()
def digits(run):
    run.fit(*datasets.load_digits(return_X_y=True), n_estimators=20)


@case()
def diabetes_stopped_early(run):
    run.fit(*datasets.load_diabetes(return_X_y=True), regress=True, n_estimators=200, patience=10)


def is_right(name, library, seed, folder, verbose):
    train, cause, where = CASES[name]
    with record(folder) as recording:
        train(Run(library, seed))
    diagnosis = diagnose(recording.trial)
    problems = [finding for finding in diagnosis.findings if finding.is_problem]
    right = [(one.rule, where in one.where) for one in problems] == [(cause, True)] * bool(cause)
    failures = [one.reason for one in (*diagnosis.skipped, *recording.trial.gaps) if "failed" in one.reason]
    if verbose or failures or not right:
        print(f"{'ok   ' if right and not failures else 'WRONG'} {name}, {library}, seed {seed}: {cause or 'healthy'}")
        for line in (*(f"{one.severity} {one.rule}: {one.message}" for one in diagnosis.findings), *failures):
            print(f"      {line}")
    return right and not failures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="only the runs whose name has this in it")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--verbose", action="store_true", help="show the findings of right diagnoses too")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    results = {"faulty": [], "healthy": []}
    with tempfile.TemporaryDirectory() as folder:
        for name in (name for name in CASES if options.pattern in name):
            results["faulty" if CASES[name][1] else "healthy"] += [
                is_right(name, library, seed, Path(folder, f"{name}-{library}-{seed}"), options.verbose)
                for library in ("xgboost", "lightgbm")
                for seed in options.seeds
            ]
    for kind, rights in results.items():
        print(f"{kind} runs with the right verdict: {sum(rights)} of {len(rights)}")
    sys.exit(0 if all(map(all, results.values())) else 1)


if __name__ == "__main__":
    main()
