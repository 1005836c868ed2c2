"""Transcription: voice activity and raw PCM."""
