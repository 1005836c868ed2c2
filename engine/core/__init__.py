"""EngineCore's loop and its scheduler: who runs when."""
