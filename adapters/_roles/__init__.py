"""The public way to bring a library's own autograd, and the defaults that make it suffice."""
