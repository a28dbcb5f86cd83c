"""Settings, training budgets and format migrations."""
