"""What the scripts for both versions share."""

import json
import os
from pathlib import Path

SOURCE = str(Path(__file__).with_name("source"))
OWN_RULE = str(Path(__file__).with_name("own_rule.py"))
IMAGE, BUCKET = os.environ.get("IMAGE"), "s3://offline"
ROLE = "arn:aws:iam::123456789012:role/Training"
ENDLESS = {"mishap": "nan", "steps": 900}
_seen = {}


def note(name, value):
    _seen[name] = value
    Path("seen.json").write_text(json.dumps(_seen, default=str))


def error_of(work):
    try:
        work()
    except Exception as error:
        return repr(error)
    return None


def launch(name, start, debugger, **facts):
    """`facts` are functions, which are called afterwards."""
    error = error_of(start)
    rules = {one["RuleConfigurationName"]: one["RuleEvaluationStatus"] for one in debugger.rule_job_summary()}
    trial = debugger.latest_job_debugger_artifacts_path()
    note(name, {"error": error, "trial": trial, "rules": rules, **{key: fact() for key, fact in facts.items()}})
