"""This release's number. The package's metadata takes it from here, which is quicker to read."""

RELEASE = "0.4.0"
