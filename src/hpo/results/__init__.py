"""What a sweep found: its leaderboard, report, exported model and predictions."""
