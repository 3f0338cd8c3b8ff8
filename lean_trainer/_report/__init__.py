"""The memory report: its data, and how that is shown. The planner works the data out."""
