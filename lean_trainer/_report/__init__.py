"""The memory report: its figures as plain data, and their table and page. Planning works the figures out."""
