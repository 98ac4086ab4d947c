"""The entry point of `python -m rage`."""

from rage.cli import main

main()
