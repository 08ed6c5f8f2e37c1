"""The core of `wrap`, which every host and guest shares. It knows no library."""
