"""What reprodb costs in time and memory, beside the bare run and two peers."""
