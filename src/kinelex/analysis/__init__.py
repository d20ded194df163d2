"""Health, precision, length, ambiguity and the recommendation, as plain records."""
