"""Turns injection on."""


def start() -> None:
    pass
