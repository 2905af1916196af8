"""One target on several GPUs, with a process for each. Only the first rank drafts, samples and schedules."""
