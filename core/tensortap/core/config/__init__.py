"""SageMaker's debughookconfig.json, parsed once into frozen values."""

from tensortap.core.config.parser import load_config, parse_config, read_document
from tensortap.core.config.values import Collection, Config, Options, RuleSpec, Schedule

__all__ = ["Collection", "Config", "Options", "RuleSpec", "Schedule", "load_config", "parse_config", "read_document"]
