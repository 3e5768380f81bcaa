"""The operating system: processes, files, sockets and the event loop. Nothing here knows what a job is."""
