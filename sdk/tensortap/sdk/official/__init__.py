"""Recording for jobs that the official `sagemaker` package launches. Nothing here imports it until it is given one."""

from tensortap.sdk.official.debugger import add_debugger

__all__ = ["add_debugger"]
