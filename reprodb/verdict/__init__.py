"""The rule: from two records to a finished verdict, with no disk and no torch. Start at rule.py."""
