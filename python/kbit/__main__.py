"""`python -m kbit` is the `kbit` command."""

from kbit_command import main

main()
