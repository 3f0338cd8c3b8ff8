"""What a step takes in bytes and seconds: recorded once, then worked out for any plan."""
