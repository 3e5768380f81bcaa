"""What the processes of a job say to each other, and how a connection proves whose it is."""
