"""A trial in other tools' formats."""
