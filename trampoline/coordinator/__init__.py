"""The coordinator: one for each job. It admits the tasks, gives them their ranks, and decides when the job fails."""
