"""`python -m tensortap`, for when the command is not on the PATH."""

from tensortap.sdk.cli import main

main()
