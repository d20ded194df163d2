"""What may come into a policy and what may go out of it, learnt from the demonstrations and saved with them."""

from kinelex.guard.guard import Guard
from kinelex.guard.limits import Limited, Limits

__all__ = ["Guard", "Limited", "Limits"]
