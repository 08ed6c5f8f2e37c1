"""The ops of the tape, by family."""
