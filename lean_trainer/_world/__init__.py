"""The processes of a run: their messages, and which of them owns each parameter."""
