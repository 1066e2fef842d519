"""There is no profiler. Many training scripts import a helper from here."""
