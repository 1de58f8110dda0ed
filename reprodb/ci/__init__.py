"""All that knows GitHub. action.yml runs boot.py twice: to check, and then to publish."""
