"""The boards. Each package's `cases` module imports no torch, so an audit can read it anywhere."""
