"""`wrap` and `wrap_module`, and the choice of a route for each call."""
