"""Every rank meets one hub over TCP, and learns its place in the layout."""
