from tensortap.sdk.verdict import *  # noqa: F403
from tensortap.trials.verdict_display import finding_lines  # noqa: F401
