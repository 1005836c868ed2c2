"""Who runs when: the worker thread, its scheduler, and the caches that spare them work."""
