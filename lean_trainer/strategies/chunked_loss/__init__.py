"""The `chunked_loss` strategy."""
