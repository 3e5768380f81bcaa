"""How a task finds the coordinator, and what it tells it."""
