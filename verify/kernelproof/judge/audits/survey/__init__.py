"""The survey: the library at real models' sizes, beside its floors and its peers."""
