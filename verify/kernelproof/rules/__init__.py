"""What makes a run valid, its score, and how runs compare: pure functions of records and boards."""
