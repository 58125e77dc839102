"""Running a call again, to find the operation that made a NaN."""
