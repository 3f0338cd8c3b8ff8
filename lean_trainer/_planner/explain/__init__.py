"""Why a plan is what it is, for its notes and the memory report."""
