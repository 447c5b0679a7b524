"""The kernel variants, the files that list them, and which of them serves a call."""
