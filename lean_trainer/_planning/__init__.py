"""Profile, search and try: from a first batch to a `Plan`."""
