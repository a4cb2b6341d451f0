"""A scikit-learn regression as a Ray Tune function: gradient boosting on the diabetes data that comes with it.

It only returns a dict, so each trial runs once, to its end.
"""

from sklearn.datasets import load_diabetes
from sklearn.ensemble import GradientBoostingRegressor
from sklearn.model_selection import KFold, cross_validate


def cross_validate_model(config):
    features, targets = load_diabetes(return_X_y=True)
    scores = cross_validate(
        GradientBoostingRegressor(**config, random_state=0),
        features,
        targets,
        cv=KFold(5, shuffle=True, random_state=0),
        scoring=["neg_root_mean_squared_error", "r2"],
    )
    return {"rmse": -scores["test_neg_root_mean_squared_error"].mean(), "r2": scores["test_r2"].mean()}
