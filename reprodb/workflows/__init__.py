"""What each command does, apart from how it is called and how it is shown."""
