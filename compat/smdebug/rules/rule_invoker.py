from tensortap.trials.rules.stepwise import invoke_rule

__all__ = ["invoke_rule"]
