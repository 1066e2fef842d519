from tensortap.sdk.verdict import *  # noqa: F403
