"""The parent of a task's ranks, and the coordinator that decides when the job has failed."""
