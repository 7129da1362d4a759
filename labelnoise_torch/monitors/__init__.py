"""What to measure during a run, when, and on which sample. No framework is known here."""
