"""What every layer shares: errors, array checks, stored formats, text tables and progress."""
