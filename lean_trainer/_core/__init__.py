"""What everything else stands on: errors, batches, meters, snapshots and torch's private names."""
