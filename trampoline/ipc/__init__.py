"""Messages between the project's processes, and the loop that waits for them."""
