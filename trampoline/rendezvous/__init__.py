"""Every task connects to one coordinator over TCP, and learns its place in the layout."""
