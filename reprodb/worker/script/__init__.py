"""A training script as a case: run as it is, watched for its first steps, and stopped."""
