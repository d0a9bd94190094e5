"""Launcher for a checkout: ``python cli.py solve example:mri -o out``."""

from zoapmc.commands import main

if __name__ == "__main__":
    main()
