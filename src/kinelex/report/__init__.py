"""Records as terminal tables and as one self-contained page."""
