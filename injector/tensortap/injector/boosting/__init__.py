"""Records boosting rounds, for any library. `xgboost/` and `lightgbm/` feed it."""
