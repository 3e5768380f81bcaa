"""The helper processes that notice a failed or stuck rank and end the job."""
