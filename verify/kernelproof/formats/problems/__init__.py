"""The part of each format that needs torch and runs a problem's code. Only the judge's confined processes import it."""
