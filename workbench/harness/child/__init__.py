"""Code that runs inside a worker process, beside the candidate."""
