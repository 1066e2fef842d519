from tensortap.injector.hooks import CollectionKeys, ReductionConfig, SaveConfig, SaveConfigMode, modes
from tensortap.injector.hooks.xgboost import Collection, Hook, del_hook, get_hook, set_hook
from tensortap.trials.trial import create_started_trial as create_trial

__all__ = [
    "Collection",
    "CollectionKeys",
    "Hook",
    "ReductionConfig",
    "SaveConfig",
    "SaveConfigMode",
    "create_trial",
    "del_hook",
    "get_hook",
    "modes",
    "set_hook",
]
