"""Code that runs inside a child process, beside the candidate."""
