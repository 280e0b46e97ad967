"""What is found by replaying a batch."""
