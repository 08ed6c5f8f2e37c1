"""How values are kept for backward, in any library: the policy, compression and offloading."""
