"""Hears what a script gives to its trainer or tracker. Each module has an `attach`, named in `startup.LIBRARIES`."""
