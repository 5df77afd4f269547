"""The record formats, and how they are read. docs/records.md describes every field.

Records that were once written must always open: a new field needs a default, and any other
change needs a new FORMAT_VERSION with a reader for the old one.
"""
