"""The process that draws the inputs, checks the outputs and holds the clock. It never imports a submission."""
