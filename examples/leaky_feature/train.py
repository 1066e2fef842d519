"""Predicts which customers leave, and does suspiciously well. It knows nothing of tensortap."""

import numpy as np
import pandas as pd
import xgboost

random = np.random.default_rng(0)
count = 4000
customers = pd.DataFrame(
    {
        "months": random.integers(1, 72, count),
        "monthly_bill": random.normal(60, 15, count),
        "support_calls": random.poisson(2, count),
    }
)
risk = 0.6 * customers.support_calls - 0.05 * customers.months + 0.02 * customers.monthly_bill - 1.5
has_left = risk + random.logistic(size=count) > 0
customers["closing_fee"] = 25.0 * has_left

model = xgboost.XGBClassifier(n_estimators=30, max_depth=3)
model.fit(customers[:3000], has_left[:3000], eval_set=[(customers[3000:], has_left[3000:])], verbose=False)
print(f"accuracy {model.score(customers[3000:], has_left[3000:]):.2f}")
