from tensortap.trials.rules.stepwise import RequiredTensors, Rule

__all__ = ["RequiredTensors", "Rule"]
