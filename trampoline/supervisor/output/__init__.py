"""The ranks' standard output and error, under --tee, --log-dir and the filters."""
