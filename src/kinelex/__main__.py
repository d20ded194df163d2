"""`python -m kinelex`, for launchers such as `accelerate launch -m`."""

from kinelex.cli import main

main()
