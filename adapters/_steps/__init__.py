"""The part of `wrap` that every host and guest share. It knows no library."""
