"""Settings, checkpoint loading and the one torch definition of target and drafter."""
