"""What every board is written against. The names in `board` and `problem` are stable; only `problem` needs torch."""
