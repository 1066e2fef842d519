from tensortap.trials.rules.stepwise import RequiredTensors, RequiredTensorsForTrial, Rule, invoke_rule

__all__ = ["RequiredTensors", "RequiredTensorsForTrial", "Rule", "invoke_rule"]
