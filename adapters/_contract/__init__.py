"""What an adapter supplies, by role, and how one is found. It knows no library."""
