"""SageMaker's `metric_definitions`: regular expressions that find metrics in the lines that a script prints."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress

from tensortap.core.errors import ConfigError

#: The member of a config that holds them.
DEFINITIONS = "MetricDefinitions"
_EXAMPLE = '[{"Name": "loss", "Regex": "loss: ([0-9.]+)"}]'


class MetricPatterns:
    """Checked definitions. Raises `ConfigError`."""

    def __init__(self, definitions: object) -> None:
        if not isinstance(definitions, list | tuple):
            raise ConfigError(f"metric_definitions is {definitions!r}. Give a list such as {_EXAMPLE}.")
        self._patterns = [_compiled(definition) for definition in definitions]

    def find(self, line: str) -> Iterator[tuple[str, float]]:
        """Each metric that the line holds, with its value: the first group of the first match, if that is a number."""
        for name, pattern in self._patterns:
            if found := pattern.search(line):
                with suppress(ValueError, TypeError):
                    yield name, float(found[1])


def _compiled(definition: object) -> tuple[str, re.Pattern[str]]:
    if not isinstance(definition, Mapping) or not all(isinstance(definition.get(k), str) for k in ("Name", "Regex")):
        raise ConfigError(f"metric_definitions holds {definition!r}. Give a list such as {_EXAMPLE}.")
    name = definition["Name"]
    try:
        pattern = re.compile(definition["Regex"])
    except re.error as error:
        raise ConfigError(f"The Regex of the metric {name!r} is not one of Python's: {error}. Correct it.") from None
    if not pattern.groups:
        raise ConfigError(f"The Regex of the metric {name!r} has no group. Put the number in parentheses: {_EXAMPLE}.")
    return name, pattern
